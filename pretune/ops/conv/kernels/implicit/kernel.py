"""A convolution as a matrix product on the tensor cores. Its rows are the result's pixels, of all samples."""

import triton
import triton.language as tl

from pretune.backends.triton.finish.kernel import ended
from pretune.backends.triton.tiles import coordinates, load


@triton.jit
def implicit(
    source: tl.tensor, w: tl.tensor, result: tl.tensor, bias: tl.tensor, residual: tl.tensor,
    rows: int, columns: int, terms: int, height: int, width: int, source_height: int, source_width: int, parts: int,
    TAPS: tl.constexpr, STRIDE: tl.constexpr, DILATION: tl.constexpr, PAD: tl.constexpr, FORWARD: tl.constexpr,
    ACTIVATION: tl.constexpr, NEGATIVE_SLOPE: tl.constexpr, RESIDUAL: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    """`terms` and `columns` are the channels of the source and of the result. Each of `parts` sums some of the terms
    into a result of its own. A data gradient has a stride of 1, and takes the filter's taps in reverse."""
    across, down, number = tl.cdiv(columns, TILE_N), tl.cdiv(rows, TILE_M), tl.program_id(0)
    column = number % across * TILE_N + tl.arange(0, TILE_N)[None, :]
    row, part = number // across % down * TILE_M + tl.arange(0, TILE_M)[:, None], number // across // down
    sample, _, top, left = coordinates(row, 1, height, width)
    top, left = top * STRIDE[0] - PAD[0], left * STRIDE[1] - PAD[1]
    along, under = tl.arange(0, TILE_K)[None, :], tl.arange(0, TILE_K)[:, None]
    source += ((sample * source_height + top) * source_width + left) * terms + along
    taps: tl.constexpr = TAPS[0] * TAPS[1]
    w += column * (taps * terms) + under if FORWARD else under * (taps * columns) + column
    turns, total = tl.cdiv(terms, TILE_K) * taps, tl.zeros((TILE_M, TILE_N), tl.float32)
    for turn in tl.range(turns * part // parts, turns * (part + 1) // parts, num_stages=3):
        tap, first = turn % taps, turn // taps * TILE_K
        lower, further, inside = tap // TAPS[1] * DILATION[0], tap % TAPS[1] * DILATION[1], row < rows
        inside &= ((top + lower).to(tl.uint32) < source_height) & ((left + further).to(tl.uint32) < source_width)
        values = tl.load(
            source + ((lower * source_width + further) * terms + first), inside & (along < terms - first), 0
        )
        step = tap * terms + first if FORWARD else (first * taps + taps - 1 - tap) * columns
        total = tl.dot(values, tl.load(w + step, (column < columns) & (under < terms - first), 0), total)
    at, wanted = (part * rows + row) * columns + column, (row < rows) & (column < columns)
    if bias is not None:
        total += load(bias + column, (column < columns) & (part == 0))
    tl.store(result + at, ended(total, residual, at, wanted, ACTIVATION, NEGATIVE_SLOPE, RESIDUAL), wanted)
