"""From BLAS's column-major terms to ours.

A column-major D = A B is the row-major product of B's transpose and A's, in the same memory.
"""

from collections.abc import Sequence
from typing import Any

from pretune.schema.calls import Strided, gemm_call
from pretune.schema.errors import ProblemError
from pretune.schema.gemm import Gemm
from pretune.workloads.tally import Unsupported


def stored(rows: int, columns: int, ld: int | None = None, batch: int = 1, stride: int | None = None) -> Strided:
    """A column-major matrix, or a batch of them."""
    if not rows * columns * batch:
        raise Unsupported("calls on empty tensors")
    if ld is not None and ld < rows and columns > 1:
        raise ProblemError("ld", f"{ld} is less than the {rows} elements that it must step over")
    ld = rows if ld is None else ld
    return Strided((batch, rows, columns), (ld * columns if stride is None else stride, 1, ld))


def transposed(matrix: Strided) -> Strided:
    (batch, rows, columns), (stride, down, across) = matrix
    return Strided((batch, columns, rows), (stride, across, down))


def column_major_gemm(a: Strided, b: Strided, d: Strided, **fields: Any) -> Gemm:
    """The problem behind d = a b, where d is column-major. `fields` are already in row-major terms."""
    return gemm_call(transposed(b), transposed(a), transposed(d), **fields)


def blas_gemm(
    trans: str, sizes: Sequence[int], lds: Sequence[int | None], strides: Sequence[int | None], **fields: Any
) -> Gemm:
    """From BLAS's arguments: letters such as "tn"; m, n, k and the batch; the layouts of A, B and D, None if packed."""
    m, n, k, batch = sizes
    a, b, d = (
        stored(*shape, ld, batch, stride) if letter == "n" else transposed(stored(*shape[::-1], ld, batch, stride))
        for shape, letter, ld, stride in zip(((m, k), (k, n), (m, n)), trans + "n", lds, strides, strict=True)
    )
    return column_major_gemm(a, b, d, **fields)
