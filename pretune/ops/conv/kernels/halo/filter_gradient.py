"""Gradients of small filters of stride 1, on Hopper, in two passes that repeat bit for bit."""

import struct
from itertools import product
from math import prod

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.occupancy import HOPPER_SMS
from pretune.backends.kernels.wgmma import wgmma
from pretune.backends.program import Kernel, Pointer, ProgramSource, Scalar
from pretune.ops.conv.kernels.halo.tiling import MOST_LINES, SLICE, HaloTiling, Tile, likeliest_first, takes
from pretune.ops.conv.kernels.repair import repair_kernel
from pretune.schema.conv import Conv
from pretune.schema.tensor import ceil_div, round_up

_MOST_CHANNELS = 128  # more fill the libraries' tiles
_HEIGHTS, _WIDTHS = (2, 4, 6, 8, 14), (8, 16, 32, 40, 56, 64)
_PIXELS = range(112, 257)
_STAGES = range(2, 5)
_ADDERS, _ADDED = 12, 128  # a block of the second kernel: its warps, and the elements that it ends with


def configs(problem: Conv) -> list[Tile]:
    if problem.direction != "backward_filter" or not takes(problem, _MOST_CHANNELS):
        return []
    tilings = (HaloTiling(problem, *shape) for shape in product(_HEIGHTS, _WIDTHS) if prod(shape) in _PIXELS)
    return likeliest_first([tiling for tiling in tilings if _STAGES[0] * _stage_lines(tiling) <= MOST_LINES])


def source(problem: Conv, config: Tile) -> ProgramSource:
    tile_h, tile_w = config
    tiling, (taps_h, taps_w) = HaloTiling(problem, tile_h, tile_w), problem.weight[2:]
    lines = _stage_lines(tiling)
    stages = min(_STAGES[-1], MOST_LINES // lines)
    more = wgmma(problem.dtype, problem.dtype, SLICE * taps_w, transposed=True)
    more |= {"STAGES": stages, "STAGE_LINES": lines, "ADDERS": _ADDERS, "TERMS": ceil_div(HOPPER_SMS, _ADDERS)}
    first = tiling.kernel("halo_filter", more, 128 * taps_h, stages * lines)
    *inputs, gradient = first.arguments
    sums, partial = tiling.slices * taps_h * taps_w * SLICE * SLICE, Pointer(None)
    arguments = (Scalar(struct.pack("i", tiling.parts)), partial, gradient)
    second = Kernel(first.source, "pretune_halo_filter_sum", arguments, sums // _ADDED, 32 * _ADDERS)
    # Where a tile hangs over dy it multiplies x by zeros, and the tensor cores cannot leave those products out.
    hangs_over = problem.output[2] % tile_h or problem.output[3] % tile_w
    repair = [repair_kernel(problem)] if hangs_over else []
    return ProgramSource((first._replace(arguments=(*inputs, partial)), second, *repair), 4 * sums * tiling.parts)


def _stage_lines(tiling: HaloTiling) -> int:
    """A tile of dy, and the input under it."""
    return tiling.tile_h * tiling.tile_w + round_up(prod(tiling.span), 8)


KERNEL = OwnKernel("halo_filter", configs, source)
