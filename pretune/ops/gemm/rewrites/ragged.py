"""Split the last few columns off a GEMM whose n is unaligned, so that a large transposed B needs no padded copy."""

from msgspec.structs import replace

from pretune.backends.staging import VECTOR_BYTES, Variants, per_vector, same_indices
from pretune.backends.steps import Call, Copy, Recipe
from pretune.ops.gemm.rewrites.pad import is_aligned
from pretune.schema.dtypes import itemsize
from pretune.schema.gemm import Gemm
from pretune.schema.tensor import packed_strides, round_up

_ROW_MULTIPLE = 64


def is_valid(problem: Gemm) -> bool:
    a, b = problem.sources
    aligned = problem.alignment == VECTOR_BYTES and is_aligned(a) and is_aligned(b)
    simple = problem.epilogue in ("none", "bias") and not problem.accumulate and problem.batch == 1
    return aligned and simple and problem.trans_b and 0 < problem.n % per_vector(a.dtype) < problem.n


def variants(problem: Gemm) -> Variants:
    if problem.n > 4 * _ROW_MULTIPLE:
        yield {}


def recipe(problem: Gemm) -> Recipe:
    _, b, d, *_ = operands = problem.operands()
    shape = (1, problem.m, round_up(problem.n, _ROW_MULTIPLE))
    wide = d._replace(name="inner d", shape=shape, strides=packed_strides(shape))
    buffers = tuple(wide.name if operand is d else operand.name for operand in operands)
    even = problem.n - problem.n % per_vector(problem.dtype)
    column_bytes = {"b": b.strides[2] * itemsize(b.dtype), "d": itemsize(d.dtype), "bias": itemsize(d.dtype)}
    column_bytes["scale_b"] = itemsize("f32") * problem.row_scales
    calls = [
        Call(
            replace(problem, n=stop - start, ldb=b.strides[2], ldd=shape[2]),
            buffers,
            tuple(start * column_bytes.get(operand.name, 0) for operand in operands),
        )
        for start, stop in ((0, even), (even, problem.n))
    ]
    link = same_indices(d, wide)
    return Recipe((*calls, Copy(link.extents, link.inner, link.outer, VECTOR_BYTES, problem.alignment)), (wide,))
