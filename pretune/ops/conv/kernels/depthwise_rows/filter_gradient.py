"""Channels-first depthwise filter gradients of one or two axes, which repeat bit for bit."""

from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.source import SizedSource
from pretune.backends.program import ProgramSource, pointers
from pretune.ops.conv.kernels.depthwise.forward import THREADS
from pretune.ops.conv.kernels.depthwise_rows.tiling import PLANES, Tiling, tilings
from pretune.ops.conv.kernels.ending import then_summed
from pretune.schema.conv import Conv
from pretune.schema.tensor import ceil_div, round_up

_WARPS = (16384, 4096, 65536)  # more even out the SMs' shares, and each has its sums to add up
_MOST_PARTS = 2048
_SIZES = f"TILES TILES_PER_PART PARTS {PLANES}"


class Config(NamedTuple):
    tile_h: int
    tile_w: int
    shifted: int
    warps: int  # of the whole grid


def configs(problem: Conv) -> list[Config]:
    shapes = tilings(problem) if problem.direction == "backward_filter" else []
    return [Config(*shape, warps) for warps in _WARPS for shape in shapes]


def source(problem: Conv, config: Config) -> ProgramSource:
    """With more than one part to a channel, one kernel leaves partial sums in the workspace and the next adds them."""
    tile_h, tile_w, shifted, warps = config
    tiling = Tiling.of(problem, tile_h, tile_w, shifted)
    tiles = problem.input[0] * tiling.down.tiles * tiling.across.tiles
    warps_per_part = problem.groups * tiling.down.blocks * tiling.across.blocks
    tiles_per_part = round_up(ceil_div(tiles, min(_MOST_PARTS, ceil_div(warps, warps_per_part))), 32)
    parts = ceil_div(tiles, tiles_per_part)
    definitions = tiling.definitions() | {
        "SOURCE_ALIGNED": 0 if shifted else tiling.source_aligned,
        "TARGET_ALIGNED": 0 if shifted and tiling.target_aligned < tiling.vector else tiling.target_aligned,
        "RESULT": "f32" if parts > 1 else problem.result.dtype,
        "TILES": tiles,
        "TILES_PER_PART": tiles_per_part,
        "PARTS": parts,
    }
    largest = max(tiling.largest, parts * problem.result.size)
    text = SizedSource(__package__, "rows depthwise_rows_filter", definitions, _SIZES, largest)
    blocks = ceil_div(parts * warps_per_part, THREADS // 32)
    kernel = text.kernel("pretune_depthwise_rows_filter", pointers(3), blocks, THREADS)
    return then_summed(problem, kernel, parts) if parts > 1 else ProgramSource((kernel,))


KERNEL = OwnKernel("depthwise_rows_filter", configs, source)
