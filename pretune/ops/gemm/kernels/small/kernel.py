"""Products that are too small for a library's tiles. A program takes several tiles, from anywhere in the batch."""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import coordinates, load, program, real_of


@triton.jit
def small(
    a: tl.tensor, b: tl.tensor, d: tl.tensor, batch: int, m: int, n: int, k: int,
    a_batch: int, a_row: int, a_column: int, b_batch: int, b_row: int, b_column: int,
    d_batch: int, d_row: int, d_column: int,
    TILES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr, UNROLL: tl.constexpr,
    ACCUMULATE: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of one row keeps its TERMS sums apart until the end. Taller tiles are for the tensor cores."""
    tile = program(WIDE) * TILES + tl.arange(0, TILES)[:, None, None]
    matrix, _, down, across = coordinates(tile, 1, tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS))
    row = down * ROWS + tl.arange(0, ROWS)[None, :, None]
    column = across * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    has_row, has_column = (matrix < batch) & (row < m), (matrix < batch) & (column < n)
    rows, columns = a + (matrix * a_batch + row * a_row), b + (matrix * b_batch + column * b_column)
    real: tl.constexpr = real_of(d.dtype)
    total = tl.zeros((TILES, TERMS if ROWS == 1 else ROWS, COLUMNS), real)
    for start in tl.range(0, k, TERMS, loop_unroll_factor=UNROLL):
        term = start + tl.arange(0, TERMS)[None, :, None]
        if ROWS == 1:
            left = load(rows + term * a_column, has_row & (term < k))
            total += left * load(columns + term * b_row, has_column & (term < k))
        else:
            beside = start + tl.arange(0, TERMS)[None, None, :]
            left = tl.load(rows + beside * a_column, has_row & (beside < k), 0.0)
            total = tl.dot(left, tl.load(columns + term * b_row, has_column & (term < k), 0.0), total, "ieee")
    if ROWS == 1:
        total = tl.sum(total, 1, keep_dims=True)
    results = d + (matrix * d_batch + row * d_row + column * d_column)
    if ACCUMULATE:
        total += load(results, has_row & has_column)
    tl.store(results, total, has_row & has_column)
