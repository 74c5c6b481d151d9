"""Channels-first depthwise convolutions and data gradients of one or two axes, with the epilogue in the same kernel."""

from pretune.backends.kernels.conv_ending import epilogue
from pretune.backends.kernels.depthwise import THREADS
from pretune.backends.kernels.rows import Tiling, tilings
from pretune.backends.kernels.source import assemble, blocks_for
from pretune.backends.program import Kernel, ProgramSource, pointers
from pretune.schema.conv import Conv


def variants(problem: Conv) -> list[dict[str, int]]:
    return [] if problem.direction == "backward_filter" else tilings(problem)


def source(problem: Conv, tile_h: int, tile_w: int, shifted: int) -> ProgramSource:
    tiling = Tiling.of(problem, tile_h, tile_w, shifted)
    realigned = shifted and tile_h == tiling.across.divisor == 1 and tiling.target_aligned < tiling.vector
    across = blocks_for(tiling.across.target + realigned * (tiling.vector - 1), tile_w)
    threads = problem.input[0] * problem.groups * tiling.down.tiles * across
    definitions = tiling.definitions() | {
        "SOURCE_ALIGNED": 0 if shifted else tiling.source_aligned,
        "REALIGNED": realigned,
        "STORED": tiling.vector if realigned else tiling.target_aligned,
        "TILES_ACROSS": f"{across}u",
        "THREADS": threads,
        "FLIP": 1 if problem.direction == "forward" else "(-1)",
        **epilogue(problem),
    }
    text = assemble("rows epilogue depthwise_rows", definitions, largest=tiling.largest)
    arguments = pointers(len(problem.operands()))
    return ProgramSource((Kernel(text, "pretune_depthwise_rows", arguments, blocks_for(threads, THREADS), THREADS),))
