"""Layer and RMS norm, in both directions. RMS norm has no `mean`.

Rows that a tile holds whole are read once. For longer ones a first launch takes each row's two sums.
"""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import load, load_or, program


@triton.jit
def norm_row_sums(
    x: tl.tensor, dy: tl.tensor, weight: tl.tensor, mean: tl.tensor, rstd: tl.tensor, sums: tl.tensor, eps: float,
    size: int, COLUMNS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Forward it leaves the statistics, and backward the averages that `norm_rows` calls drift and tilt."""
    row, column = program(WIDE), tl.arange(0, COLUMNS)
    centre = 0.0
    if mean is not None and dy is not None:
        centre = tl.load(mean + row)
    elif mean is not None:  # a mean of the first columns alone could be far off, and lose the variance's digits
        total = tl.zeros((COLUMNS,), tl.float32)
        for start in range(0, size, COLUMNS):
            total += load(x + row * size + start + column, start + column < size)
        centre = tl.sum(total) / size
    first, second = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, size, COLUMNS):
        at, mask = row * size + start + column, start + column < size
        deviation = tl.where(mask, load(x + at, mask) - centre, 0)
        term = deviation if dy is None else load(dy + at, mask) * load_or(weight, start + column, mask, 1.0)
        first, second = first + term, second + term * deviation
    if dy is None:
        tl.store(rstd + row, tl.rsqrt(tl.sum(second) / size + eps.to(tl.float32)))
        if mean is not None:
            tl.store(mean + row, centre + tl.sum(first) / size)
    else:
        tl.store(sums + 2 * row, tl.sum(first) / size)
        tl.store(sums + 2 * row + 1, tl.sum(second) / size * tl.load(rstd + row))


@triton.jit
def norm_rows(
    x: tl.tensor, dy: tl.tensor, result: tl.tensor, weight: tl.tensor, bias: tl.tensor, mean: tl.tensor,
    rstd: tl.tensor, dweight: tl.tensor, dbias: tl.tensor, sums: tl.tensor, eps: float, rows: int, size: int,
    parts: int, WHOLE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """`parts` programs share the rows of some columns, and each has a row of `dweight` and `dbias` for its sums."""
    number, blocks = program(WIDE), 1 if WHOLE else tl.cdiv(size, COLUMNS)
    part, column = number // blocks, number % blocks * COLUMNS + tl.arange(0, COLUMNS)
    scale, offset = load_or(weight, column, column < size, 1.0), load_or(bias, column, column < size, 0.0)
    dweights, dbiases = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(part * ROWS, rows, parts * ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)[:, None]
        real = row < rows
        at, mask = row * size + column[None, :], real & (column < size)[None, :]
        values = load(x + at, mask)
        if dy is None and WHOLE:
            if mean is not None:
                centre = tl.sum(values, 1, keep_dims=True) / size
                values = tl.where(mask, values - centre, 0)
                tl.store(mean + row, centre, real)
            inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / size + eps.to(tl.float32))
            tl.store(rstd + row, inverse, real)
        else:
            values, inverse = values - load_or(mean, row, real, 0.0), load(rstd + row, real)
        normal = values * inverse
        if dy is None:
            tl.store(result + at, normal * scale[None, :] + offset[None, :], mask)
        else:
            given = load(dy + at, mask)
            slope, dweights, dbiases = given * scale[None, :], dweights + given * normal, dbiases + given
            if WHOLE:
                drift, tilt = tl.sum(slope, 1, keep_dims=True) / size, tl.sum(slope * normal, 1, keep_dims=True) / size
            else:
                drift, tilt = load(sums + 2 * row, real), load(sums + 2 * row + 1, real)
            if mean is not None:
                slope -= drift
            tl.store(result + at, (slope - normal * tilt) * inverse, mask)
    if dweight is not None:
        tl.store(dweight + part * size + column, tl.sum(dweights, 0), column < size)
    if dbias is not None:
        tl.store(dbias + part * size + column, tl.sum(dbiases, 0), column < size)


@triton.jit
def _sum_columns(
    partial: tl.tensor,
    total: tl.tensor,
    rows: int,
    size: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    column, sums = program(WIDE) * COLUMNS + tl.arange(0, COLUMNS), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        sums += load(partial + row * size + column[None, :], (row < rows) & (column < size)[None, :])
    tl.store(total + column, tl.sum(sums, 0), column < size)


@triton.jit
def norm_column_sums(
    dweights: tl.tensor, dbiases: tl.tensor, dweight: tl.tensor, dbias: tl.tensor, rows: int, size: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    if dweight is not None:
        _sum_columns(dweights, dweight, rows, size, ROWS, COLUMNS, WIDE)
    if dbias is not None:
        _sum_columns(dbiases, dbias, rows, size, ROWS, COLUMNS, WIDE)
