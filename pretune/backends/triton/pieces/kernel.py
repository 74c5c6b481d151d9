"""Write f32 values as bf16 pieces."""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import tile


@triton.jit
def pieces(
    source: tl.tensor, target: tl.tensor, rows: int, padded_lines: int, padded_length: int, lines: int, length: int,
    steps: tl.tuple, target_steps: tl.tuple,
    BLOCKS: tl.constexpr, TILE_C: tl.constexpr, TILE_P: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """`rows` are the padded lines of the whole batch. BLOCKS has a place in PIECES for each block of the target."""
    column, row = tile(padded_length, rows, TILE_C, TILE_P, True, WIDE)
    batch, line, wanted = row // padded_lines, row % padded_lines, (row < rows) & (column < padded_length)
    values = tl.load(
        source + batch * steps[0] + line * steps[1] + column, wanted & (line < lines) & (column < length), 0
    )
    upper = (values.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)  # rounding could overflow
    is_finite = tl.abs(values) < float("inf")
    rest = tl.where(is_finite, values - upper, 0)
    middle = rest.to(tl.bfloat16).to(tl.float32)
    each = tl.where(values != values, float("nan"), upper), tl.where(is_finite, upper, 0), middle, rest - middle
    first = target + batch * target_steps[0] + line * target_steps[2] + column
    for block in tl.static_range(len(BLOCKS)):
        tl.store(first + block * target_steps[1], each[BLOCKS[block]], wanted)
