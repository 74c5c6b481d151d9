"""Channels-first depthwise convolutions and data gradients of one or two axes, with the epilogue in the same kernel."""

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.source import SizedSource
from pretune.backends.program import ProgramSource, pointers
from pretune.ops.conv.kernels.depthwise.forward import THREADS
from pretune.ops.conv.kernels.depthwise_rows.tiling import PLANES, TileConfig, Tiling, tilings
from pretune.ops.conv.kernels.ending import epilogue
from pretune.schema.conv import Conv
from pretune.schema.tensor import ceil_div

_SIZES = f"THREADS {PLANES}"


def configs(problem: Conv) -> list[TileConfig]:
    return [] if problem.direction == "backward_filter" else tilings(problem)


def source(problem: Conv, config: TileConfig) -> ProgramSource:
    tile_h, tile_w, shifted = config
    tiling = Tiling.of(problem, tile_h, tile_w, shifted)
    realigned = shifted and tile_h == tiling.across.divisor == 1 and tiling.target_aligned < tiling.vector
    across = ceil_div(tiling.across.target + realigned * (tiling.vector - 1), tile_w)
    threads = problem.input[0] * problem.groups * tiling.down.tiles * across
    definitions = tiling.definitions() | {
        "SOURCE_ALIGNED": 0 if shifted else tiling.source_aligned,
        "REALIGNED": realigned,
        "STORED": tiling.vector if realigned else tiling.target_aligned,
        "TILES_ACROSS": lambda sizes: sizes.unsigned(across),
        "THREADS": threads,
        "FLIP": 1 if problem.direction == "forward" else "(-1)",
        **epilogue(problem),
    }
    text = SizedSource(__package__, "rows epilogue depthwise_rows", definitions, _SIZES, tiling.largest)
    arguments = pointers(len(problem.operands()))
    return ProgramSource((text.kernel("pretune_depthwise_rows", arguments, ceil_div(threads, THREADS), THREADS),))


KERNEL = OwnKernel("depthwise_rows", configs, source)
