"""Channels-first depthwise filter gradients of one or two axes, which repeat bit for bit."""

from math import prod

from pretune.backends.kernels.depthwise import THREADS
from pretune.backends.kernels.finish import sum_kernel
from pretune.backends.kernels.rows import Tiling, tilings
from pretune.backends.kernels.source import assemble, blocks_for
from pretune.backends.program import Kernel, Pointer, ProgramSource, pointers
from pretune.backends.steps import Sum
from pretune.schema.conv import Conv
from pretune.schema.tensor import Operand, round_up

_WARPS = (16384, 4096, 65536)  # more even out the SMs' shares, and each has its sums to add up
_MOST_PARTS = 2048


def variants(problem: Conv) -> list[dict[str, int]]:
    shapes = tilings(problem) if problem.direction == "backward_filter" else []
    return [shape | {"warps": warps} for warps in _WARPS for shape in shapes]


def source(problem: Conv, tile_h: int, tile_w: int, shifted: int, warps: int) -> ProgramSource:
    """With more than one part to a channel, one kernel leaves partial sums in the workspace and the next adds them."""
    tiling, size = Tiling.of(problem, tile_h, tile_w, shifted), prod(problem.weight)
    tiles = problem.input[0] * tiling.down.tiles * tiling.across.tiles
    warps_per_part = problem.groups * tiling.down.blocks * tiling.across.blocks
    tiles_per_part = round_up(blocks_for(tiles, min(_MOST_PARTS, blocks_for(warps, warps_per_part))), 32)
    parts = blocks_for(tiles, tiles_per_part)
    partial = Operand("partial", "f32", (1, parts, size), (0, size, 1))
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
    if parts == 1:
        return ProgramSource((kernel,))
    total = sum_kernel(Sum(partial, Operand("w", problem.result.dtype, (1, size), (size, 1))))
    first = kernel._replace(arguments=(*pointers(2), Pointer(None)))
    return ProgramSource((first, total._replace(arguments=(Pointer(None), Pointer(2)))), partial.nbytes)
