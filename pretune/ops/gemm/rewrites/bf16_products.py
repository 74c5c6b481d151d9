"""Compute an f32 GEMM on tensor cores: each value is three bf16 pieces, and six of their nine products matter.

The six lie side by side along k, so one bf16 GEMM adds them up. A long k goes in parts, which keeps both the scratch
and the tensor cores' rounding small.
"""

from msgspec.structs import replace

from pretune.backends.staging import MOST_SCRATCH, Nesting, Variants
from pretune.backends.steps import Call, Recipe, Split
from pretune.schema.gemm import EPILOGUES, Gemm
from pretune.schema.tensor import Operand, round_up

NESTING = Nesting(later=True)
# The smallest first. Only the last sees infinities and NaNs: times another piece, which may be 0, they could give NaN.
_TERMS = (
    ("finite", "low"),
    ("low", "finite"),
    ("middle", "middle"),
    ("finite", "middle"),
    ("middle", "finite"),
    ("high", "high"),
)
_LONGEST, _SHORTEST, _MOST_PARTS = 4096, 64, 64


def is_valid(problem: Gemm, size: int) -> bool:
    """`size` is the most of k that one part takes."""
    epilogue = EPILOGUES[problem.epilogue]
    in_parts = size % 8 == 0 and size <= _LONGEST and size * _MOST_PARTS >= problem.k
    return problem.bf16_products and in_parts and not (epilogue.aux or epilogue.gradient_of)


def variants(problem: Gemm) -> Variants:
    bytes_per_k = sum(_pieces(problem, axis, 0, 8).target.nbytes for axis in (0, 1)) // 8
    yield {"size": max(_SHORTEST, min(_LONGEST, MOST_SCRATCH // bytes_per_k // _SHORTEST * _SHORTEST))}


def recipe(problem: Gemm, size: int) -> Recipe:
    parts = -(-problem.k // size)
    size = min(size, round_up(-(-problem.k // parts), _SHORTEST))
    steps: list[Split | Call] = []
    for start in range(0, problem.k, size):
        a, b = (_pieces(problem, factor, start, size) for factor in (0, 1))
        inner = replace(
            problem,
            dtype="bf16",
            out_dtype="f32",
            bf16_products=False,
            k=len(_TERMS) * size,
            lda=a.target.strides[2],
            ldb=b.target.strides[2],
            stride_a=a.target.strides[0],
            stride_b=b.target.strides[0],
            accumulate=problem.accumulate or start > 0,
            epilogue=problem.epilogue if start + size >= problem.k else "none",
        )
        buffers = (a.target.name, b.target.name, *(operand.name for operand in inner.operands()[2:]))
        steps += [a, b, Call(inner, buffers, (0,) * len(buffers))]
    return Recipe(tuple(steps), (a.target, b.target))


def _pieces(problem: Gemm, factor: int, start: int, size: int) -> Split:
    """Of `size` along k from `start`, with zeros past its end. They keep the factor's order in memory."""
    matrix, blocks = problem.sources[factor], tuple(term[factor] for term in _TERMS)
    batch, other, taken = (
        matrix.shape[0] if matrix.strides[0] else 1,
        matrix.shape[1 + factor],
        min(size, problem.k - start),
    )
    k_step, other_step = matrix.strides[2 - factor], matrix.strides[1 + factor]
    if (problem.trans_a, problem.trans_b)[factor] == bool(factor):  # k runs along the rows
        source = matrix._replace(shape=(batch, other, taken), strides=(matrix.strides[0], other_step, 1))
        lines, length, steps = other, size, (size, len(blocks) * size)
    else:
        source = matrix._replace(shape=(batch, taken, other), strides=(matrix.strides[0], k_step, 1))
        lines, length = size, round_up(other, 8)
        steps = (size * length, length)
    strides = (len(blocks) * lines * length * (batch > 1), *steps, 1)
    target = Operand(f"pieces of {matrix.name}", "bf16", (batch, len(blocks), lines, length), strides)
    return Split(source, start * k_step, target, blocks, problem.alignment)
