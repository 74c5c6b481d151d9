"""Filter gradients of few channels or narrow groups, on tensor cores, in two passes that repeat bit for bit."""

from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.source import widest
from pretune.backends.program import ProgramSource, pointers
from pretune.ops.conv.kernels.ending import then_summed
from pretune.ops.conv.kernels.thin.tiling import (
    THREADS,
    Estimate,
    ThinTiling,
    filter_counts,
    likeliest_first,
    takes,
    tile_shapes,
)
from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import ceil_div

_MOST_CHANNELS = 64
_WASTEFUL = 1.4  # times the work of the best way to share out the same tile


class Config(NamedTuple):
    channels: int
    filters: int
    shares: int  # of a tile's pixels among a block's warps
    tile_h: int
    tile_w: int
    resident: int  # blocks on one SM


def configs(problem: Conv) -> list[Config]:
    if problem.direction != "backward_filter" or not takes(problem, _MOST_CHANNELS):
        return []
    return likeliest_first(problem, _estimates)


@lru_cache(maxsize=64)
def _estimates(problem: Conv) -> list[Estimate]:
    slicings = [count for count in range(1, 33) if problem.weight[1] % count == 0]
    found, size = [], itemsize(problem.dtype)
    for channels, filters, shares, pixels in product(slicings, filter_counts(problem, 16), (1, 2, 4), (64, 128, 256)):
        for tile_h, tile_w in tile_shapes(problem, pixels):
            tiling = ThinTiling(problem, channels, filters, tile_h, tile_w)
            eights, held = ceil_div(tiling.elements * shares, THREADS // 4), tiling.held
            sums, slopes = eights * filters // 4, pixels * filters * size // 4 // THREADS
            products = pixels * size // 32 // shares * (filters // 4 + eights * max(8 // size, filters // 10))
            per_tile = 4 * (products + 3 * held + 2 * slopes + 40)
            for resident in tiling.residents(sums + eights + filters // 4 + held + slopes, _shared_bytes(tiling)):
                config = Config(channels, filters, shares, tile_h, tile_w, resident)
                found.append(Estimate(config, tiling.slices, per_tile, 64 * sums))
    works = [((each.config.tile_h, each.config.tile_w), each.slices * each.per_tile) for each in found]
    least = dict(sorted(works, reverse=True))
    return [each for each, (tile, work) in zip(found, works, strict=True) if work < _WASTEFUL * least[tile]]


def source(problem: Conv, config: Config) -> ProgramSource:
    """One kernel leaves partial sums in the workspace, and the next adds them up."""
    channels, filters, shares, tile_h, tile_w, resident = config
    tiling = ThinTiling(problem, channels, filters, tile_h, tile_w)
    neighbours = problem.weight[0] // problem.groups if tiling.is_last else problem.output[-1]
    more: dict[str, object] = {
        "SHARES": shares,
        "VECTOR": widest(problem.alignment // itemsize(problem.dtype), neighbours),
        "LINE_PITCH": _lines(tiling)[1],
        "TRANSPOSED": '".trans"' if tiling.is_last else '""',
    }
    first = tiling.kernel("thin_filter", resident, more, pointers(3), _shared_bytes(tiling))
    return then_summed(problem, first, tiling.parts(resident) * shares)


def _lines(tiling: ThinTiling) -> tuple[int, int]:
    """Of the staged dy: how many there are, and how far apart, which spreads an mma's operand over the banks."""
    pixels = tiling.tile_h * tiling.tile_w
    if tiling.is_last:
        return pixels, tiling.filters + 8
    return tiling.filters, pixels + 16 // itemsize(tiling.problem.dtype)


def _shared_bytes(tiling: ThinTiling) -> int:
    return prod(_lines(tiling)) * itemsize(tiling.problem.dtype) + tiling.staged_bytes


KERNEL = OwnKernel("thin_filter", configs, source)
