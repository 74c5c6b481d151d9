"""Resizing by gathering: along all axes at once, or along one after another."""

from math import ceil, floor, frexp, prod
from typing import Any, NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.program import Kernel, ProgramSource
from pretune.backends.triton.planes import WARPS, Planes, per_axis
from pretune.backends.triton.source import Constant, arguments_of, scratch, triton_kernel
from pretune.schema.resize import Resize
from pretune.schema.tensor import round_up

_MOST_UNROLLED = 16  # taps


class Config(NamedTuple):
    elements: int  # of a tile
    planes: int
    separate: int  # a launch for each axis, with f32 sums between them


def configs(problem: Resize) -> list[Config]:
    tiles = [(2048, 8), (2048, 16), (4096, 16), (1024, 8), (4096, 8), (4096, 32), (256, 1)]
    if problem.direction == "forward" or len(problem.steps) == 1:
        return [Config(*each, 0) for each in tiles]
    likely = int(prod(_taps(problem, axis) for axis in range(len(problem.steps))) > 2 * _MOST_UNROLLED)
    return [
        Config(*each, way)
        for way, some in ((likely, tiles[:4]), (1 - likely, tiles[:2]), (likely, tiles[4:]))
        for each in some
    ]


def source(problem: Resize, config: Config) -> ProgramSource:
    planes, given, axes = Planes.of(problem, problem.layout), arguments_of(problem), range(len(problem.steps))
    buffers, workspace_bytes, passes = [given[problem.sources[0].name]], 0, [(planes, list(axes))]
    if config.separate:  # the outer axes first, since their loads are whole vectors and they have the most data
        before, after = planes.result, planes.source
        passes = [
            (
                Planes(
                    planes.outer * prod(before[:at]),
                    after[at : at + 1],
                    before[at : at + 1],
                    prod(after[at + 1 :]) * planes.inner,
                ),
                [at],
            )
            for at in axes
        ]
    for each, _ in passes[:-1]:
        buffers.append(scratch(workspace_bytes))
        workspace_bytes += round_up(4 * each.outer * prod(each.result) * each.inner, 16)
    buffers.append(given[problem.result.name])
    wide = given["WIDE"] or workspace_bytes > 1 << 32
    kernels = (
        _kernel(problem, config, *each, {"source": buffers[at], "result": buffers[at + 1], "WIDE": wide})
        for at, each in enumerate(passes)
    )
    return ProgramSource(tuple(kernels), workspace_bytes)


def _kernel(problem: Resize, config: Config, planes: Planes, axes: list[int], given: dict[str, Any]) -> Kernel:
    taps = [_taps(problem, axis) for axis in axes]
    given |= planes.arguments(problem, config.elements, config.planes)
    given |= per_axis("step_d step_h step_w", [problem.steps[axis] for axis in axes], 1.0)
    given |= per_axis("taps_d taps_h taps_w", [Constant(count) if count <= 6 else count for count in taps])
    given |= {
        "BACKWARD": problem.direction == "backward",
        "LINEAR": problem.mode == "linear",
        "HALF": 0.0 if problem.mode == "nearest" or problem.align_corners else 0.5,
        "UNROLL": 4 if max(taps) > 6 else prod(taps) if prod(taps) <= _MOST_UNROLLED else taps[-1],
    }
    return triton_kernel(__package__, "resize", given["programs"], WARPS, given)


def _taps(problem: Resize, axis: int) -> int:
    """The most terms that an element of the result has along this axis."""
    reach, step, size = 1 + (problem.mode == "linear"), problem.steps[axis], problem.output[2 + axis]
    if problem.direction == "forward":
        return reach
    if not step:
        return size
    is_exact = frexp(step)[0] == 0.5  # or else rounding can bring another coordinate within reach
    return ceil(reach / step) if is_exact else floor(reach / step + size * 2.0**-21) + 1


KERNEL = OwnKernel("resize", configs, source, is_default=True)
