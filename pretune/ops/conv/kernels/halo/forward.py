"""Forward convolutions of a small filter and up to 64 channels, on Hopper, with the epilogue in the same kernel."""

from itertools import product
from math import prod

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.wgmma import wgmma
from pretune.backends.program import ProgramSource
from pretune.ops.conv.kernels.ending import epilogue
from pretune.ops.conv.kernels.halo.tiling import MOST_LINES, SLICE, HaloTiling, Tile, likeliest_first, takes
from pretune.schema.conv import Conv
from pretune.schema.tensor import round_up

_WIDTHS = (14, 20, 28, 40, 56, 62)
_COLUMNS = (256, 128)  # of a product. With fewer, reading the filters from shared memory sets the pace


def configs(problem: Conv) -> list[Tile]:
    if problem.direction != "forward" or not takes(problem, SLICE):
        return []
    halo = (problem.weight[3] - 1) * problem.dilation[1]
    shapes = dict.fromkeys(((most + halo) // (width + halo), width) for most, width in product(_COLUMNS, _WIDTHS))
    tilings = (HaloTiling(problem, *shape) for shape in shapes)
    return likeliest_first([tiling for tiling in tilings if _lines(tiling) <= MOST_LINES])


def source(problem: Conv, config: Tile) -> ProgramSource:
    tiling = HaloTiling(problem, *config)
    more = wgmma(problem.dtype, problem.dtype, _columns(tiling)) | epilogue(problem)
    more |= {"STAGE_LINES": _stage_lines(tiling), "PAIR": f'"{problem.dtype}x2"'}
    return ProgramSource((tiling.kernel("epilogue halo", more, 256, _lines(tiling)),))


def _columns(tiling: HaloTiling) -> int:
    return round_up((tiling.tile_h - 1) * tiling.span[1] + tiling.tile_w, 8)


def _stage_lines(tiling: HaloTiling) -> int:
    """The columns that round a product up read past the input."""
    return round_up(prod(tiling.span) + 7, 8)


def _lines(tiling: HaloTiling) -> int:
    return SLICE * prod(tiling.problem.weight[2:]) + 2 * _stage_lines(tiling)


KERNEL = OwnKernel("halo", configs, source)
