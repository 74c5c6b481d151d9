"""From BLAS's column-major terms to ours.

A column-major D = A B is the row-major product of B's transpose and A's, in the same memory.
"""

from typing import Any

from pretune.schema.calls import Strided, gemm_call
from pretune.schema.errors import ProblemError
from pretune.schema.gemm import Gemm


def stored(rows: int, columns: int, ld: int | None = None, batch: int = 1, stride: int | None = None) -> Strided:
    """A column-major matrix, or a batch of them."""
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
