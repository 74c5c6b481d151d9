"""Column sums, in a fixed order."""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import load, program


@triton.jit
def column_sums(
    source: tl.tensor, target: tl.tensor, rows: int, columns: int, batch_stride: int, row_stride: int,
    column_stride: int, TILE_R: tl.constexpr, TILE_C: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(columns, TILE_C)
    batch, column = program(WIDE) // across, program(WIDE) % across * TILE_C + tl.arange(0, TILE_C)
    first = source + batch * batch_stride + column[None, :] * column_stride
    total = tl.zeros((TILE_R, TILE_C), tl.float64 if source.dtype.element_ty == tl.float64 else tl.float32)
    for start in range(0, rows, TILE_R):
        row = start + tl.arange(0, TILE_R)[:, None]
        total += load(first + row * row_stride, (row < rows) & (column[None, :] < columns))
    tl.store(target + batch * columns + column, tl.sum(total, 0), column < columns)
