"""Attention in f32. As in PyTorch's memory-efficient kernel, each product is three of TF32 on the tensor cores.

Triton's own "tf32x3" copies both factors twice, which is too slow for large heads. So their kernels rely on the tensor
cores reading only the leading bits of an f32, and multiply each factor again by the rest of the other. The tensor cores
also round sums towards zero, so each step of a long sum starts afresh and is added outside them.
"""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import coordinates, load, program

_HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def _masked(
    scores: tl.tensor, query: tl.tensor, key: tl.tensor, keys: int, mask: tl.tensor, row: tl.tensor,
    CAUSAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`row` is where each query's part of the mask starts."""
    seen = key < keys
    if CAUSAL:
        seen &= key <= query
    if mask is not None:
        seen &= tl.load(mask + (row + key), seen, 0) != 0
    return tl.where(seen, scores, _HIDDEN)


@triton.jit
def _rest(values: tl.tensor) -> tl.tensor:
    """What TF32 leaves out."""
    return values - (values.to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)


@triton.jit
def attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, mask: tl.tensor, y: tl.tensor, factor: float, q_len: int, keys: int,
    q_batch: int, q_head: int, q_token: int, k_batch: int, k_head: int, k_token: int,
    v_batch: int, v_head: int, v_token: int, y_batch: int, y_head: int, y_token: int,
    mask_batch: int, mask_head: int, mask_token: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, CAUSAL: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, TERMS: tl.constexpr, COLUMNS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A program makes some rows of y, with a running maximum and sum over the keys."""
    sample, head, down, _ = coordinates(program(WIDE), HEADS, tl.cdiv(q_len, ROWS), 1)
    row, term, column = down * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, TERMS), tl.arange(0, COLUMNS)[None, :]
    query = tl.minimum(row, q_len - 1)
    queries = load(q + (sample * q_batch + head * q_head + query * q_token + term[None, :]), term[None, :] < SIZE)
    k += sample * k_batch + head // GROUP * k_head
    v += sample * v_batch + head // GROUP * v_head
    in_mask = sample * mask_batch + head * mask_head + query * mask_token
    highest, weights = tl.full((ROWS,), -3.4028234e38, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, tl.minimum(keys, (down + 1) * ROWS) if CAUSAL else keys, KEYS):
        key = start + tl.arange(0, KEYS)
        others = load(k + (tl.minimum(key, keys - 1)[None, :] * k_token + term[:, None]), term[:, None] < SIZE)
        scores = tl.dot(queries, others, input_precision="tf32x3") * factor
        scores = _masked(scores, query, key[None, :], keys, mask, in_mask, CAUSAL)
        before, highest = highest, tl.maximum(highest, tl.max(scores, 1))
        shares, fading = tl.exp(scores - highest[:, None]), tl.exp(before - highest)
        values = load(v + (key[:, None] * v_token + column), (key[:, None] < keys) & (column < VALUE_SIZE))
        weights = weights * fading + tl.sum(shares, 1)
        total = tl.dot(shares, values, total * fading[:, None], "tf32x3")
    total *= tl.where(weights == 0, 0.0, 1 / weights)[:, None]
    results = y + (sample * y_batch + head * y_head + row * y_token + column)
    tl.store(results, total, (row < q_len) & (column < VALUE_SIZE))


@triton.jit
def attention_scores(
    q: tl.tensor, k: tl.tensor, weights: tl.tensor, q_len: int, keys: int, pitch: int,
    q_batch: int, q_head: int, q_token: int, k_batch: int, k_head: int, k_token: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    sample, head, down, across = coordinates(program(WIDE), HEADS, tl.cdiv(q_len, ROWS), tl.cdiv(keys, COLUMNS))
    row, key = down * ROWS + tl.arange(0, ROWS)[:, None], across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    q += sample * q_batch + head * q_head
    k += sample * k_batch + head // GROUP * k_head
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, SIZE, TERMS):
        term = start + tl.arange(0, TERMS)
        queries = load(q + (row * q_token + term[None, :]), (row < q_len) & (term[None, :] < SIZE))
        others = load(k + (key * k_token + term[:, None]), (key < keys) & (term[:, None] < SIZE))
        part = tl.dot(_rest(queries), others, input_precision="tf32")
        part = tl.dot(queries, _rest(others), part, "tf32")
        total += tl.dot(queries, others, part, "tf32")
    tl.store(weights + (((sample * HEADS + head) * q_len + row) * pitch + key), total, (row < q_len) & (key < pitch))


@triton.jit
def attention_softmax(
    weights: tl.tensor, rests: tl.tensor, mask: tl.tensor, factor: float, batch: int, q_len: int, keys: int, pitch: int,
    mask_batch: int, mask_head: int, mask_token: int,
    HEADS: tl.constexpr, CAUSAL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """It turns whole rows of scores into weights."""
    row, key = program(WIDE) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    _, sample, head, query = coordinates(row, batch, HEADS, q_len)
    inside = (row < batch * HEADS * q_len) & (key < pitch)
    in_mask = sample * mask_batch + head * mask_head + query * mask_token
    scores = _masked(load(weights + (row * pitch + key), inside) * factor, query, key, keys, mask, in_mask, CAUSAL)
    highest = tl.max(scores, 1, keep_dims=True)
    shares = tl.exp(scores - tl.where(highest == _HIDDEN, 0.0, highest))
    total = tl.sum(shares, 1, keep_dims=True)
    shares *= tl.where(total == 0, 0.0, 1 / total)
    tl.store(weights + (row * pitch + key), shares, inside)
    tl.store(rests + (row * pitch + key), _rest(shares), inside)


@triton.jit
def attention_values(
    weights: tl.tensor, rests: tl.tensor, v: tl.tensor, y: tl.tensor, q_len: int, keys: int, pitch: int,
    v_batch: int, v_head: int, v_token: int, y_batch: int, y_head: int, y_token: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE_SIZE: tl.constexpr, AFRESH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """It makes y transposed, since a right factor of TF32 must lie along its terms, and v does not."""
    sample, head, across, down = coordinates(program(WIDE), HEADS, tl.cdiv(VALUE_SIZE, COLUMNS), tl.cdiv(q_len, ROWS))
    row, column = down * ROWS + tl.arange(0, ROWS)[None, :], across * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    v += sample * v_batch + head // GROUP * v_head
    total, first = tl.zeros((COLUMNS, ROWS), tl.float32), ((sample * HEADS + head) * q_len + row) * pitch
    for start in range(0, keys, TERMS):
        key = start + tl.arange(0, TERMS)
        values = load(v + (key[None, :] * v_token + column), (key[None, :] < keys) & (column < VALUE_SIZE))
        at, inside = first + key[:, None], (row < q_len) & (key[:, None] < pitch)
        shares, rest = load(weights + at, inside), _rest(values)
        part = tl.dot(rest, shares, None if AFRESH else total, "tf32")
        part = tl.dot(values - rest, load(rests + at, inside), part, "tf32")
        part = tl.dot(values - rest, shares, part, "tf32")
        total = total + part if AFRESH else part
    results = y + (sample * y_batch + head * y_head + row * y_token + column)
    tl.store(results, total, (row < q_len) & (column < VALUE_SIZE))
