"""A product on the tensor cores, whose left factor is read through a window: a convolution, or with one tap a GEMM.

Rows are the result's pixels, of all samples. The terms of each tap are taken TILE_K at a time.
"""

import triton
import triton.language as tl

from pretune.backends.triton.finish.kernel import activated
from pretune.backends.triton.tiles import coordinates, load


@triton.jit
def _factor(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The tensor cores would cut an f32 short, and so shrink every sum. The libraries round it."""
    values = tl.load(pointers, mask, 0)
    if values.dtype == tl.float32:
        rounded = (values.to(tl.int32, bitcast=True) + 4096 & -8192).to(tl.float32, bitcast=True)
        values = tl.where(values == values, rounded, values)
    return values


@triton.jit
def product(
    a: tl.tensor, b: tl.tensor, result: tl.tensor, bias: tl.tensor, residual: tl.tensor,
    rows: int, columns: int, terms: int, height: int, width: int, source_height: int, source_width: int,
    a_steps: tl.tuple, b_steps: tl.tuple, steps: tl.tuple, parts: int,
    TAPS: tl.constexpr, STRIDE: tl.constexpr, DILATION: tl.constexpr, PAD: tl.constexpr,
    ACTIVATION: tl.constexpr, NEGATIVE_SLOPE: tl.constexpr, ADDS_FIRST: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The steps of `a` are those of sample, height, width and term; of `b`, tap, term and column; and of the result,
    part, sample, pixel and column. Each of `parts` makes the sum of some terms."""
    across, down, number = tl.cdiv(columns, TILE_N), tl.cdiv(rows, TILE_M), tl.program_id(0)
    column = number % across * TILE_N + tl.arange(0, TILE_N)[None, :]
    row, part = number // across % down * TILE_M + tl.arange(0, TILE_M)[:, None], number // across // down
    sample, _, h, w = coordinates(row, 1, height, width)
    top, left = h * STRIDE[0] - PAD[0], w * STRIDE[1] - PAD[1]
    along, under = tl.arange(0, TILE_K)[None, :], tl.arange(0, TILE_K)[:, None]
    a += sample * a_steps[0] + top * a_steps[1] + left * a_steps[2] + along * a_steps[3]
    b += under * b_steps[1] + column * b_steps[2]
    blocks = tl.cdiv(terms, TILE_K)
    turns, total = blocks * (TAPS[0] * TAPS[1]), tl.zeros((TILE_M, TILE_N), tl.float32)
    for turn in tl.range(turns * part // parts, turns * (part + 1) // parts, num_stages=STAGES):
        tap, first = turn % (TAPS[0] * TAPS[1]), turn // (TAPS[0] * TAPS[1]) * TILE_K
        lower, further, inside = tap // TAPS[1] * DILATION[0], tap % TAPS[1] * DILATION[1], row < rows
        if source_width is not None:
            inside &= ((top + lower).to(tl.uint32) < source_height) & ((left + further).to(tl.uint32) < source_width)
        lefts = _factor(
            a + (lower * a_steps[1] + further * a_steps[2] + first * a_steps[3]), inside & (along < terms - first)
        )
        rights = _factor(b + (tap * b_steps[0] + first * b_steps[1]), (column < columns) & (under < terms - first))
        total = tl.dot(lefts, rights, total, "tf32")
    at = part * steps[0] + sample * steps[1] + (h * width + w) * steps[2] + column * steps[3]
    wanted = (row < rows) & (column < columns)
    if bias is not None:
        total += load(bias + column, (column < columns) & (part == 0))
    if residual is not None and ADDS_FIRST:
        total += load(residual + at, wanted)
    total = activated(total, ACTIVATION, NEGATIVE_SLOPE)
    if residual is not None and not ADDS_FIRST:
        total += load(residual + at, wanted)
    tl.store(result + at, total, wanted)
