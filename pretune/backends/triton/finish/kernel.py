"""All that follows a product, in one pass. Source and target may be the same memory.

A matrix is its pointer and its strides of batch, row and column.
"""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import load, load_as, tile

_GELU, _CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.044715)  # of its tanh form


@triton.jit
def _at(matrix: tl.tuple, place: tl.tuple) -> tl.tensor:
    return matrix[0] + (place[0] * matrix[1] + place[1] * matrix[2]) + place[2] * matrix[3]


@triton.jit
def _read(matrix: tl.tuple, place: tl.tuple, is_line: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """A value that a whole row shares is loaded once."""
    return load(_at(matrix, (place[0], place[1], 0)), is_line) if matrix[3] == 0 else load(_at(matrix, place), inside)


@triton.jit
def _logistic(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def _gelu_gate(x: tl.tensor) -> tl.tensor:
    return _logistic(_GELU * (x + _CUBIC * x * x * x))


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr, NEGATIVE_SLOPE: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0, x)  # in this order, so that NaN passes
    elif ACTIVATION == "leaky_relu":
        x = tl.where(x < 0, x * NEGATIVE_SLOPE, x)
    elif ACTIVATION == "sigmoid":
        x = _logistic(x)
    elif ACTIVATION == "swish":
        x *= _logistic(x)
    elif ACTIVATION == "gelu":
        x *= _gelu_gate(x)
    return x


@triton.jit
def ended(
    sums: tl.tensor, residual: tl.tensor, at: tl.tensor, mask: tl.tensor,
    ACTIVATION: tl.constexpr, NEGATIVE_SLOPE: tl.constexpr, RESIDUAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A convolution's, which have their bias."""
    if RESIDUAL == 1:
        sums += load(residual + at, mask)
    sums = activated(sums, ACTIVATION, NEGATIVE_SLOPE)
    return sums + load(residual + at, mask) if RESIDUAL == 2 else sums


@triton.jit
def finish(
    source: tl.tuple, target: tl.tuple, scale_a: tl.tuple, scale_b: tl.tuple, before: tl.tuple, bias: tl.tuple,
    aux: tl.tuple, after: tl.tuple, lines: int, rows: int, columns: int,
    ACTIVATION: tl.constexpr, NEGATIVE_SLOPE: tl.constexpr, DTYPE: tl.constexpr,
    TILE_C: tl.constexpr, TILE_P: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """`lines` are the rows of the whole batch. A ReLU's `aux` has a bit for each column. DTYPE is the source's."""
    column, line = tile(columns, lines, TILE_C, TILE_P, True, WIDE)
    batch, row, is_line = line // rows, line % rows, line < lines
    place, inside = (batch, row, column), is_line & (column < columns)
    values = load_as(_at(source, place), inside, DTYPE)
    if scale_a is not None:
        values *= _read(scale_a, place, is_line, inside) * _read(scale_b, place, is_line, inside)
    if before is not None:
        values += _read(before, place, is_line, inside)
    if bias is not None:
        values += _read(bias, place, is_line, inside)
    if ACTIVATION == "drelu":
        values = tl.where(tl.load(_at(aux, (batch, row, column // 8)), inside, 0) >> column % 8 & 1 == 1, values, 0)
    elif ACTIVATION == "dgelu":
        x = _read(aux, place, is_line, inside)
        gate = _gelu_gate(x)
        values *= gate + x * gate * (1 - gate) * _GELU * (1 + 3 * _CUBIC * x * x)
    elif aux is not None and ACTIVATION == "relu":
        bits = tl.reshape(tl.where(values > 0, 1 << column % 8, 0), (TILE_P, TILE_C // 8, 8))
        byte = tl.min(column) // 8 + tl.arange(0, TILE_C // 8)[None, :]
        tl.store(_at(aux, (batch, row, byte)), tl.sum(bits, 2), is_line & (8 * byte < columns))
    elif aux is not None:
        tl.store(_at(aux, place), values, inside)
    values = activated(values, ACTIVATION, NEGATIVE_SLOPE)
    if after is not None:
        values += _read(after, place, is_line, inside)
    tl.store(_at(target, place), values, inside)
