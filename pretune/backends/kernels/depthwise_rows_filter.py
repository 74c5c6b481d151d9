"""Channels-first depthwise filter gradients of one or two axes, which repeat bit for bit."""

from pretune.backends.kernels.conv_ending import partial_sums, then_summed
from pretune.backends.kernels.depthwise import THREADS
from pretune.backends.kernels.rows import Tiling, tilings
from pretune.backends.kernels.source import assemble, blocks_for
from pretune.backends.program import Kernel, ProgramSource, pointers
from pretune.schema.conv import Conv
from pretune.schema.tensor import round_up

_WARPS = (16384, 4096, 65536)  # more even out the SMs' shares, and each has its sums to add up
_MOST_PARTS = 2048


def variants(problem: Conv) -> list[dict[str, int]]:
    shapes = tilings(problem) if problem.direction == "backward_filter" else []
    return [shape | {"warps": warps} for warps in _WARPS for shape in shapes]


def source(problem: Conv, tile_h: int, tile_w: int, shifted: int, warps: int) -> ProgramSource:
    """With more than one part to a channel, one kernel leaves partial sums in the workspace and the next adds them."""
    tiling = Tiling.of(problem, tile_h, tile_w, shifted)
    tiles = problem.input[0] * tiling.down.tiles * tiling.across.tiles
    warps_per_part = problem.groups * tiling.down.blocks * tiling.across.blocks
    tiles_per_part = round_up(blocks_for(tiles, min(_MOST_PARTS, blocks_for(warps, warps_per_part))), 32)
    parts = blocks_for(tiles, tiles_per_part)
    partial = partial_sums(problem, parts)
    definitions = tiling.definitions() | {
        "SOURCE_ALIGNED": 0 if shifted else tiling.source_aligned,
        "TARGET_ALIGNED": 0 if shifted and tiling.target_aligned < tiling.vector else tiling.target_aligned,
        "RESULT": partial.dtype if parts > 1 else problem.result.dtype,
        "TILES": tiles,
        "TILES_PER_PART": tiles_per_part,
        "PARTS": parts,
    }
    text = assemble("rows depthwise_rows_filter", definitions, largest=max(tiling.largest, partial.span))
    blocks = blocks_for(parts * warps_per_part, THREADS // 32)
    kernel = Kernel(text, "pretune_depthwise_rows_filter", pointers(3), blocks, THREADS)
    return then_summed(problem, kernel, partial) if parts > 1 else ProgramSource((kernel,))
