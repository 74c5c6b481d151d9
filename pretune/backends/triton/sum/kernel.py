"""Column sums, in a fixed order."""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import load_as, program, real_of


@triton.jit
def _sums(
    source: tl.tensor, first: tl.tensor, real: tl.tensor, rows: int, row_stride: int,
    DTYPE: tl.constexpr, TILE_R: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((TILE_R, first.shape[0]), real_of(source.dtype))
    for start in tl.range(0, rows, TILE_R, num_stages=STAGES):
        row = start + tl.arange(0, TILE_R)[:, None]
        total += load_as(source + first[None, :] + row * row_stride, (row < rows) & real[None, :], DTYPE)
    return tl.sum(total, 0)


@triton.jit
def column_sums(
    source: tl.tensor, target: tl.tensor, rows: int, columns: int, batch_stride: int, row_stride: int,
    column_stride: int, DTYPE: tl.constexpr, TILE_R: tl.constexpr, TILE_C: tl.constexpr, STAGES: tl.constexpr,
    ALIGNED: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Unless the source is known to be ALIGNED, its address tells whether it can be loaded in vectors."""
    across = tl.cdiv(columns, TILE_C)
    batch, column = program(WIDE) // across, program(WIDE) % across * TILE_C + tl.arange(0, TILE_C)
    first, real, address = batch * batch_stride + column * column_stride, column < columns, source.to(tl.int64)
    if ALIGNED:
        total = _sums(source, first, real, rows, row_stride, DTYPE, TILE_R, STAGES)
    elif address % 16 == 0:
        aligned = tl.multiple_of(address.to(source.dtype), 16)
        total = _sums(aligned, first, real, rows, row_stride, DTYPE, TILE_R, STAGES)
    else:
        total = _sums(source, first, real, rows, row_stride, DTYPE, TILE_R, 1)
    tl.store(target + batch * columns + column, total, real)
