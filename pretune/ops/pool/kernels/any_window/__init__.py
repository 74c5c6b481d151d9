"""Adaptive pooling, and windows too large to unroll, such as global ones."""

from math import prod
from typing import Any, NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.program import ProgramSource
from pretune.backends.triton.planes import WARPS, Planes, per_axis
from pretune.backends.triton.source import Constant, arguments_of, in_vectors, power_of_two, triton_kernel
from pretune.schema.pool import Pool
from pretune.schema.tensor import MOST_IN_32_BITS, ceil_div

_LARGE = 36  # elements of a window


class Config(NamedTuple):
    elements: int  # of a tile, with its lanes
    planes: int
    lanes: int  # that share a window


def configs(problem: Pool) -> list[Config]:
    window = prod(problem.taps)
    if not (problem.size or window >= _LARGE):
        return []
    if problem.direction == "backward":
        return [Config(*each, 1) for each in ((2048, 16), (1024, 8), (4096, 32), (4096, 16), (1024, 32), (1024, 2))]
    if problem.layout == "channels_last" and problem.input[1] > 1:
        found = [Config(1024, planes, lanes) for lanes in (1, 4, 16, 64) for planes in (1, 4)]
        fitting = min(window, (1 << 20) / prod(problem.output))
    else:
        tiles = (
            (1024, 8, 1),
            (2048, 16, 8),
            (4096, 32, 4),
            (2048, 16, 32),
            (1024, 32, 32),
            (2048, 16, 128),
            (512, 4, 128),
            (1024, 4, 256),
            (1024, 1, 1024),
        )
        found = [Config(*each) for each in tiles]
        fitting = window / 2
    return sorted(found, key=lambda config: max(config.lanes / fitting, fitting / config.lanes))


def source(problem: Pool, config: Config) -> ProgramSource:
    planes, forward, given = Planes.of(problem, problem.layout), problem.direction == "forward", arguments_of(problem)
    whole = prod(problem.output[2:]) == 1 and problem.taps == problem.input[2:] and not any(map(any, problem.padding))
    axes: list[Any] = [
        (*each, *pads) for *each, pads in zip(problem.window, problem.stride, problem.padding, strict=True)
    ]
    taps = problem.taps if forward else _readers(problem)
    if whole:
        planes, axes, taps = (
            planes._replace(source=(prod(planes.source),), result=(prod(planes.result),)),
            [],
            (prod(taps),),
        )
    given |= planes.arguments(problem, config.elements // config.lanes, config.planes)
    if whole and forward and planes.inner == 1:  # a tile of one position
        given |= {"TILE_C": config.elements // config.lanes, "TILE_P": 1}
        given["programs"] = ceil_div(planes.outer, given["TILE_C"])
    given |= per_axis("AXIS_D AXIS_H AXIS_W", axes, None)
    given |= per_axis("taps_d taps_h taps_w", [Constant(count) if count <= 3 else count for count in taps])
    if whole and forward:
        given["taps_w"] = in_vectors(problem, taps[0])
    elif whole and planes.inner == 1:
        given["positions"] = in_vectors(problem, planes.result[0])
    given |= {"WHOLE": whole, "COUNT_PADDING": problem.count_padding, "LANES": config.lanes}
    given["UNROLL"] = min(max(4, 4096 // config.elements), power_of_two(ceil_div(prod(taps), config.lanes)))
    given["WIDE"] |= any(
        (old + 1) * (new + 4) > MOST_IN_32_BITS for old, new in zip(problem.input[2:], problem.size, strict=False)
    )
    return ProgramSource(
        (triton_kernel(__package__, "pool_windows" if forward else "pool_gradient", given["programs"], WARPS, given),)
    )


def _readers(problem: Pool) -> tuple[int, ...]:
    """For each axis, the most windows that hold one element."""
    if problem.size:
        sizes = zip(problem.input[2:], problem.size, strict=True)
        return tuple(ceil_div(new, old) + bool(old % new and new % old) for old, new in sizes)
    return tuple(map(min, map(ceil_div, problem.window, problem.stride), problem.output[2:]))


class NoChoice(NamedTuple):
    """One tile serves all problems."""


def _loop_configs(problem: Pool) -> list[NoChoice]:
    return [] if problem.size else [NoChoice()]


KERNEL = OwnKernel("pool_any_window", configs, source, is_default=True)
# It takes small windows too, and is the witness of the kernel that unrolls them.
LOOP = OwnKernel("pool_loop", _loop_configs, lambda problem, _: source(problem, Config(1024, 8, 1)), is_default=True)
