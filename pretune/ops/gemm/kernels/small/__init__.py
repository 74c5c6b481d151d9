"""Large batches of tiny matrices or of vector-matrix products, and many short rows times one tiny matrix."""

from itertools import chain
from math import prod
from typing import Any, NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.knobs import in_turn
from pretune.backends.program import ProgramSource
from pretune.backends.triton.planes import THREADS, WARPS
from pretune.backends.triton.source import Constant, arguments_of, in_vectors, power_of_two, triton_kernel
from pretune.schema.dtypes import FLOATS, itemsize
from pretune.schema.gemm import Gemm
from pretune.schema.tensor import Operand, ceil_div

_LEAST_BATCH, _LEAST_RESULTS = 64, 1 << 14
_THIN, _TINY, _SMALL = 4, 16, 48  # sizes
_LARGEST_TILE = 64


class Config(NamedTuple):
    tiles: int  # to a program
    rows: int
    columns: int
    terms: int  # along k


def configs(problem: Gemm) -> list[Config]:
    m, n, k = problem.m, problem.n, problem.k
    if problem.dtype not in FLOATS or problem.fused or problem.sm_count:
        return []
    is_batch = problem.batch >= _LEAST_BATCH and (min(m, n, k) <= _THIN or max(m, n) <= _SMALL)
    if not (is_batch or (max(k, min(m, n)) <= _TINY and problem.result.size >= _LEAST_RESULTS)):
        return []
    return list(
        dict.fromkeys(chain(in_turn([_of_many_rows(problem), *_of_one_row(problem)]), *_of_one_row(problem, 2)))
    )


def _of_one_row(problem: Gemm, larger: int = 1) -> list[list[Config]]:
    """Those whose threads run along B's columns, and those along its terms. The way in which B lies comes first."""
    _, b, _ = _matrices(problem, 1)
    (_, k, n), vector = b.shape, max(4, 16 // itemsize(problem.dtype))
    wide, deep = (min(_LARGEST_TILE, power_of_two(size)) for size in (n, k))
    across = [(wide, 1, max(4, min(vector, wide))), (1, 1, 4), (min(wide, 16), 1, 4)]  # with elements to a thread
    along = [(1, deep, vector), (1, max(1, deep // 4), 4)]
    along.insert(0 if k <= 8 else 2, (min(wide, 4), deep, 16))
    return [
        [Config(larger * each * THREADS // columns // terms, 1, columns, terms) for columns, terms, each in way]
        for way in ((across, along) if b.strides[2] == 1 and n > 1 else (along, across))
    ]


def _of_many_rows(problem: Gemm) -> list[Config]:
    (_, m, k), (_, _, n), _ = (each.shape for each in _matrices(problem, 16))
    if problem.dtype == "f64" or min(m, k) <= 8:
        return []
    sizes = [min(_LARGEST_TILE, max(least, power_of_two(size))) for least, size in ((16, m), (8, n), (16, k))]
    return [Config(tiles, *sizes) for tiles in (4, 8, 2, 1) if tiles * prod(sizes) // min(sizes) <= 64 * THREADS]


def _matrices(problem: Gemm, rows: int) -> list[Operand]:
    """A, B and D, or those of the transposed product: a vector is best as A in tiles of one row, and else as B."""
    a, b, d = problem.operands()
    if (problem.n if rows == 1 else problem.m) > 1:
        return [a, b, d]
    return [
        each._replace(shape=(each.shape[0], *each.shape[:0:-1]), strides=(each.strides[0], *each.strides[:0:-1]))
        for each in (b, a, d)
    ]


def source(problem: Gemm, config: Config) -> ProgramSource:
    buffers, matrices = arguments_of(problem), _matrices(problem, config.rows)
    (batch, m, k), n = matrices[0].shape, matrices[1].shape[2]
    sizes = {"m": m, "n": n, "k": k}
    given: dict[str, Any] = {"WIDE": buffers["WIDE"], "batch": batch, "ACCUMULATE": problem.accumulate}
    for name, matrix in zip("abd", matrices, strict=True):
        given[name] = buffers[matrix.name]
        for axis, extent, stride in zip(("batch", "row", "column"), matrix.shape, matrix.strides, strict=True):
            sizes[f"{name}_{axis}"] = stride * (extent > 1)
    given |= {name: Constant(size) if size <= _TINY else in_vectors(problem, size) for name, size in sizes.items()}
    given |= {name.upper(): value for name, value in config._asdict().items()}
    given["UNROLL"] = 1 if config.rows > 1 else min(4, ceil_div(k, config.terms))
    tiles = batch * ceil_div(m, config.rows) * ceil_div(n, config.columns)
    return ProgramSource((triton_kernel(__package__, "small", ceil_div(tiles, config.tiles), WARPS, given),))


KERNEL = OwnKernel("small", configs, source)
