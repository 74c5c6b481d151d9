"""Attention from its definition, in f32 or f64 and for heads of any size.

A tensor is its pointer and its strides of batch, head and token. A program makes TILE tokens of one CHUNK of a head.
"""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import load, real_of

_HIDDEN = tl.constexpr(-float("inf"))


@triton.jit
def _task(heads: int, length: int, CHUNKS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """This program's sample, head, first token and chunk."""
    number, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(length, TILE)
    plane = number // CHUNKS // tiles
    return plane // heads, plane % heads, number // CHUNKS % tiles * TILE, number % CHUNKS


@triton.jit
def _rows(tensor: tl.tuple, sample: int, head: int, first: int, length: int, TILE: tl.constexpr) -> tl.tuple:
    """The pointers of a tile of tokens, and which are real."""
    token = first + tl.arange(0, TILE)[:, None]
    return tensor[0] + sample * tensor[1] + head * tensor[2] + token * tensor[3], token < length


@triton.jit
def _chunk(rows: tl.tuple, chunk: int, SIZE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    at = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    return rows[0] + at, rows[1] & (at < SIZE)


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float64:  # Triton 3.6 fails to compile some of its own products of those
        product = tl.sum(tl.trans(a)[:, :, None] * b[:, None, :], 0)
    else:
        product = tl.dot(a, b, input_precision="ieee")
    return product


@triton.jit
def _products(a: tl.tuple, b: tl.tuple, SIZE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Of each row of one with each of the other."""
    real: tl.constexpr = real_of(a[0].dtype)
    total = tl.zeros((a[0].shape[0], b[0].shape[0]), real)
    for chunk in tl.range(0, (SIZE + CHUNK - 1) // CHUNK, num_stages=1):
        total += _times(load(*_chunk(a, chunk, SIZE, CHUNK)), tl.trans(load(*_chunk(b, chunk, SIZE, CHUNK))))
    return total


@triton.jit
def _pairs(
    given: tl.tuple, sizes: tl.tuple, sample: int, head: int, query: int, key: int,
    FORM: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For a tile of queries and one of keys: their scores, and what dropout multiplies their weights by."""
    heads, key_heads, q_len, keys = sizes
    queries = _rows(given[0], sample, head, query, q_len, TILE)
    scores = _products(queries, _rows(given[1], sample, head // (heads // key_heads), key, keys, TILE), FORM[0], CHUNK)
    i, j = query + tl.arange(0, TILE)[:, None], key + tl.arange(0, TILE)[None, :]
    scores, seen = scores * FORM[2], (i < q_len) & (j < keys)
    if given[3] is not None:
        mask = tl.load(_rows(given[3], sample, head, query, q_len, TILE)[0] + j, seen, 0)
        if mask.dtype == tl.uint8:
            seen &= mask != 0
        else:
            scores += mask.to(scores.dtype)
    if FORM[4]:
        seen &= j <= i
    kept = tl.full(scores.shape, 1, scores.dtype)
    if FORM[3] > 0:
        draws = tl.rand(tl.load(given[4]), ((sample * heads + head) * q_len + i) * keys + j)
        kept = tl.where(draws < FORM[3], 0, kept / (1 - FORM[3]))
    return tl.where(seen, scores, _HIDDEN), kept


@triton.jit
def _slopes(
    given: tl.tuple, made: tl.tuple, sizes: tl.tuple, sample: int, head: int, query: int, key: int,
    FORM: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The weights of those pairs, and the gradients of their products."""
    heads, key_heads, q_len, keys = sizes
    scores, kept = _pairs(given, sizes, sample, head, query, key, FORM, TILE, CHUNK)
    y, dy = _rows(made[0], sample, head, query, q_len, TILE), _rows(made[2], sample, head, query, q_len, TILE)
    i = query + tl.arange(0, TILE)[:, None]
    weights = tl.exp(scores - load(made[1] + (sample * heads + head) * q_len + i, i < q_len))
    mean = tl.zeros((TILE, 1), scores.dtype)
    for chunk in tl.range(0, (FORM[1] + CHUNK - 1) // CHUNK, num_stages=1):
        terms = load(*_chunk(y, chunk, FORM[1], CHUNK)) * load(*_chunk(dy, chunk, FORM[1], CHUNK))
        mean += tl.sum(terms, 1, keep_dims=True)
    each = _products(dy, _rows(given[2], sample, head // (heads // key_heads), key, keys, TILE), FORM[1], CHUNK)
    slopes = tl.where(scores == _HIDDEN, 0, weights * (each * kept - mean) * FORM[2])
    return tl.where(scores == _HIDDEN, 0, weights * kept), slopes


@triton.jit
def attention_loop(
    given: tl.tuple, made: tl.tuple, sizes: tl.tuple,
    FORM: tl.constexpr, CHUNKS: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """`given` is q, k, v, the mask and the seed, and `made` is y, the rows' statistics and dy. FORM has the sizes of a
    head and of a value, the scale, the dropout, and whether it is causal."""
    heads, key_heads, q_len, keys = sizes
    sample, head, query, chunk = _task(heads, q_len, CHUNKS, TILE)
    real: tl.constexpr = real_of(made[0][0].dtype)
    highest, total, y = tl.full((TILE, 1), _HIDDEN, real), tl.zeros((TILE, 1), real), tl.zeros((TILE, CHUNK), real)
    for key in tl.range(0, tl.minimum(keys, query + TILE) if FORM[4] else keys, TILE, num_stages=1):
        scores, kept = _pairs(given, sizes, sample, head, query, key, FORM, TILE, CHUNK)
        higher = tl.maximum(highest, tl.max(scores, 1, keep_dims=True))
        base = tl.where(higher == _HIDDEN, 0, higher)
        weights, fading, highest = tl.exp(scores - base), tl.exp(highest - base), higher
        values = _rows(given[2], sample, head // (heads // key_heads), key, keys, TILE)
        total = total * fading + tl.sum(weights, 1, keep_dims=True)
        y = y * fading + _times(weights * kept, load(*_chunk(values, chunk, FORM[1], CHUNK)))
    pointers, wanted = _chunk(_rows(made[0], sample, head, query, q_len, TILE), chunk, FORM[1], CHUNK)
    tl.store(pointers, y / tl.where(total == 0, 1, total), wanted)
    if made[1] is not None:
        i = query + tl.arange(0, TILE)[:, None]
        logs = tl.where(total == 0, 0, highest + tl.log(total))
        tl.store(made[1] + (sample * heads + head) * q_len + i, logs, (i < q_len) & (chunk == 0))


@triton.jit
def attention_loop_dq(
    given: tl.tuple, made: tl.tuple, dq: tl.tuple, sizes: tl.tuple,
    FORM: tl.constexpr, CHUNKS: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    heads, key_heads, q_len, keys = sizes
    sample, head, query, chunk = _task(heads, q_len, CHUNKS, TILE)
    total = tl.zeros((TILE, CHUNK), made[1].dtype.element_ty)
    for key in tl.range(0, tl.minimum(keys, query + TILE) if FORM[4] else keys, TILE, num_stages=1):
        k = _rows(given[1], sample, head // (heads // key_heads), key, keys, TILE)
        slopes = _slopes(given, made, sizes, sample, head, query, key, FORM, TILE, CHUNK)[1]
        total += _times(slopes, load(*_chunk(k, chunk, FORM[0], CHUNK)))
    pointers, wanted = _chunk(_rows(dq, sample, head, query, q_len, TILE), chunk, FORM[0], CHUNK)
    tl.store(pointers, total, wanted)


@triton.jit
def attention_loop_dkv(
    given: tl.tuple, made: tl.tuple, dk: tl.tuple, dv: tl.tuple, sizes: tl.tuple,
    FORM: tl.constexpr, CHUNKS: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    heads, key_heads, q_len, keys = sizes
    sample, group, key, chunk = _task(key_heads, keys, CHUNKS, TILE)
    of_k = tl.zeros((TILE, CHUNK), made[1].dtype.element_ty)
    of_v = tl.zeros_like(of_k)
    for head in range(group * (heads // key_heads), (group + 1) * (heads // key_heads)):
        for query in tl.range(key if FORM[4] else 0, q_len, TILE, num_stages=1):
            weights, slopes = _slopes(given, made, sizes, sample, head, query, key, FORM, TILE, CHUNK)
            q, dy = _rows(given[0], sample, head, query, q_len, TILE), _rows(made[2], sample, head, query, q_len, TILE)
            of_k += _times(tl.trans(slopes), load(*_chunk(q, chunk, FORM[0], CHUNK)))
            of_v += _times(tl.trans(weights), load(*_chunk(dy, chunk, FORM[1], CHUNK)))
    pointers, wanted = _chunk(_rows(dk, sample, group, key, keys, TILE), chunk, FORM[0], CHUNK)
    tl.store(pointers, of_k, wanted)
    pointers, wanted = _chunk(_rows(dv, sample, group, key, keys, TILE), chunk, FORM[1], CHUNK)
    tl.store(pointers, of_v, wanted)
