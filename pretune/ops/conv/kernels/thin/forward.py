"""Forward convolutions of few channels, such as stems, on tensor cores and with the epilogue in the same kernel."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.source import widest
from pretune.backends.program import ProgramSource, pointers
from pretune.ops.conv.kernels.ending import epilogue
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

_MOST_CHANNELS = 8


class Config(NamedTuple):
    filters: int
    tile_h: int
    tile_w: int
    resident: int  # blocks on one SM


def configs(problem: Conv) -> list[Config]:
    if problem.direction != "forward" or not takes(problem, _MOST_CHANNELS):
        return []
    return likeliest_first(problem, _estimates)


@lru_cache(maxsize=64)
def _estimates(problem: Conv) -> list[Estimate]:
    found = []
    for filters, strips in product(filter_counts(problem, 8), (1, 2, 4)):
        for tile_h, tile_w in tile_shapes(problem, strips * THREADS // 2):
            tiling = ThinTiling(problem, problem.weight[1], filters, tile_h, tile_w)
            steps, held = _steps(tiling), tiling.held
            products = steps * (strips * max(8, filters // 5) + filters // 4)
            per_tile = 4 * (products + 3 * held + strips * filters // 2 + 40)
            for resident in tiling.residents(strips * (filters // 2 + 4) + held, _shared_bytes(tiling)):
                config = Config(filters, tile_h, tile_w, resident)
                found.append(Estimate(config, tiling.slices, per_tile, 4 * steps * filters))
    return found


def source(problem: Conv, config: Config) -> ProgramSource:
    filters, tile_h, tile_w, resident = config
    tiling = ThinTiling(problem, problem.weight[1], filters, tile_h, tile_w)
    neighbours = (problem.weight[0] // problem.groups, filters // 4) if tiling.is_last else (problem.output[-1], 2)
    more = {
        "STRIPS": 2 * tile_h * tile_w // THREADS,
        "VECTOR": widest(problem.alignment // itemsize(problem.dtype), *neighbours),
        **epilogue(problem),
    }
    given = pointers(len(problem.operands()))
    return ProgramSource((tiling.kernel("epilogue thin", resident, more, given, _shared_bytes(tiling)),))


def _steps(tiling: ThinTiling) -> int:
    return ceil_div(tiling.elements * itemsize(tiling.problem.dtype), 32)


def _shared_bytes(tiling: ThinTiling) -> int:
    """The weights, their elements' places, the biases and the input."""
    per_step = 32 * tiling.filters + 128 // itemsize(tiling.problem.dtype)
    return _steps(tiling) * per_step + 4 * tiling.filters + tiling.staged_bytes


KERNEL = OwnKernel("thin", configs, source)
