"""Any resizing, by gathering along all axes at once."""

from math import prod
from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.program import ProgramSource
from pretune.backends.triton.planes import WARPS, Planes, per_axis
from pretune.backends.triton.source import Constant, arguments_of, triton_kernel
from pretune.backends.triton.strips import links_of, taps_of
from pretune.schema.resize import Resize

_MOST_UNROLLED = 16  # taps


class Config(NamedTuple):
    elements: int  # of a tile
    planes: int


def configs(problem: Resize) -> list[Config]:
    return [Config(*each) for each in ((2048, 8), (2048, 16), (4096, 16), (1024, 8), (4096, 8), (256, 1), (4096, 32))]


def source(problem: Resize, config: Config) -> ProgramSource:
    given, taps = arguments_of(problem) | links_of(problem), taps_of(problem)
    given |= {"source": given[problem.sources[0].name], "result": given[problem.result.name]}
    given |= Planes.of(problem, problem.layout).arguments(problem, config.elements, config.planes)
    given |= per_axis("step_d step_h step_w", problem.steps, 1.0)
    given |= per_axis("taps_d taps_h taps_w", [Constant(count) if count <= 6 else count for count in taps])
    given["UNROLL"] = 4 if max(taps) > 6 else prod(taps) if prod(taps) <= _MOST_UNROLLED else taps[-1]
    return ProgramSource((triton_kernel(__package__, "resize", given["programs"], WARPS, given),))


KERNEL = OwnKernel("resize", configs, source, is_default=True)
