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
def _row_sums(pieces: tl.tuple) -> tl.tensor:
    total = pieces[0]
    for piece in tl.static_range(1, len(pieces)):
        total += pieces[piece]
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def norm_rows(
    x: tl.tensor, dy: tl.tensor, result: tl.tensor, weight: tl.tensor, bias: tl.tensor, mean: tl.tensor,
    rstd: tl.tensor, dweight: tl.tensor, dbias: tl.tensor, sums: tl.tensor, eps: float, rows: int, size: int,
    parts: int, WHOLE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PIECES: tl.constexpr,
    STAGES: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """`parts` programs share the rows of some columns, and each has a row of `dweight` and `dbias` for its sums.

    Triton's sizes are powers of two, so a tile is a list of PIECES that lie side by side.
    """
    number, blocks = program(WIDE), 1 if WHOLE else tl.cdiv(size, COLUMNS)
    part, first = number // blocks, number % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    columns = [first + index * COLUMNS for index in tl.tuple(PIECES)]
    in_each_row = [tl.broadcast_to(column, (ROWS, COLUMNS)) for column in columns]  # or threads would swap weights
    scales = [load_or(weight, column, column < size, 1.0) for column in in_each_row]
    offsets = [load_or(bias, column, column < size, 0.0) for column in in_each_row]
    dweights = [tl.zeros((ROWS, COLUMNS), tl.float32) for _ in tl.tuple(PIECES)]
    dbiases = dweights
    for start in tl.range(part * ROWS, rows, parts * ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)[:, None]
        real = row < rows
        masks = [real & (columns[it] < size) for it in tl.tuple(PIECES)]
        values = [load(x + row * size + columns[it], masks[it]) for it in tl.tuple(PIECES)]
        if dy is None and WHOLE:
            if mean is not None:
                centre = _row_sums(values) / size
                values = [tl.where(masks[it], values[it] - centre, 0) for it in tl.tuple(PIECES)]
                tl.store(mean + row, centre, real)
            inverse = tl.rsqrt(_row_sums([each * each for each in values]) / size + eps.to(tl.float32))
            tl.store(rstd + row, inverse, real)
        else:
            centre, inverse = load_or(mean, row, real, 0.0), load(rstd + row, real)
            values = [each - centre for each in values]
        normals = [each * inverse for each in values]
        if dy is None:
            results = [normals[it] * scales[it] + offsets[it] for it in tl.tuple(PIECES)]
        else:
            given = [load(dy + row * size + columns[it], masks[it]) for it in tl.tuple(PIECES)]
            slopes = [given[it] * scales[it] for it in tl.tuple(PIECES)]
            dweights = [dweights[it] + given[it] * normals[it] for it in tl.tuple(PIECES)]
            dbiases = [dbiases[it] + given[it] for it in tl.tuple(PIECES)]
            if WHOLE:
                drift, tilt = (
                    _row_sums(slopes) / size,
                    _row_sums([slopes[it] * normals[it] for it in tl.tuple(PIECES)]) / size,
                )
            else:
                drift, tilt = load(sums + 2 * row, real), load(sums + 2 * row + 1, real)
            if mean is not None:
                slopes = [each - drift for each in slopes]
            results = [(slopes[it] - normals[it] * tilt) * inverse for it in tl.tuple(PIECES)]
        for piece in tl.static_range(len(PIECES)):
            tl.store(result + row * size + columns[piece], results[piece], masks[piece])
    for piece in tl.static_range(len(PIECES)):
        to, inside = part * size + columns[piece], columns[piece] < size
        if dweight is not None:
            tl.store(dweight + to, tl.sum(dweights[piece], 0, keep_dims=True), inside)
        if dbias is not None:
            tl.store(dbias + to, tl.sum(dbiases[piece], 0, keep_dims=True), inside)


@triton.jit
def norm_column_sums(
    dweights: tl.tensor, dbiases: tl.tensor, dweight: tl.tensor, dbias: tl.tensor, rows: int, size: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    column = program(WIDE) * COLUMNS + tl.arange(0, COLUMNS)
    for_weight, for_bias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        at, mask = row * size + column[None, :], (row < rows) & (column < size)[None, :]
        for_weight, for_bias = for_weight + load_or(dweights, at, mask, 0.0), for_bias + load_or(dbiases, at, mask, 0.0)
    if dweight is not None:
        tl.store(dweight + column, tl.sum(for_weight, 0), column < size)
    if dbias is not None:
        tl.store(dbias + column, tl.sum(for_bias, 0), column < size)
