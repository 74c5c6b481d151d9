"""Copies over a nest of loops.

An index is its shift and then a weight for each loop. A side is the index of its offset, and then the
pairs of an index and a limit that must hold it.
"""

# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from pretune.backends.triton.tiles import counters, joined, program, unsigned


@triton.jit
def _value(index: tl.tuple, counts: tl.tuple) -> tl.tensor:
    total = tl.zeros(counts[0].shape, counts[0].dtype) + index[0]
    for loop in tl.static_range(len(counts)):
        total += counts[loop] * index[loop + 1]
    return total


@triton.jit
def _place(side: tl.tuple, counts: tl.tuple, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    for bound in tl.static_range(1, len(side)):
        inside &= unsigned(_value(side[bound][0], counts)) < side[bound][1]
    return _value(side[0], counts), inside


@triton.jit
def gather(
    source: tl.tensor, target: tl.tensor, total: int, extents: tl.tuple, reads: tl.tuple, writes: tl.tuple,
    LANES: tl.constexpr, WIDTH: tl.constexpr, WORDS: tl.constexpr, RAGGED: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A lane gathers WIDTH neighbours of the target and stores them at once. Where extents are compiled in, the
    compiler folds what their places have in common. Only an element that fills a store has several WORDS."""
    first = (program(WIDE) * LANES + tl.arange(0, LANES)) * WIDTH
    word, columns = tl.arange(0, WIDTH * WORDS)[None, :], ()
    for each in tl.static_range(WIDTH):
        at, readable = _place(reads, counters(first + each, extents), first + each * RAGGED < total)
        if WORDS > 1:
            values = tl.load(source + at[:, None] * WORDS + word, readable[:, None], 0)
        else:
            columns += (tl.load(source + at, readable, 0),)
    if WORDS == 1:
        values = joined(columns, WIDTH)
    at, whole = _place(writes, counters(first, extents), first + WIDTH <= total)
    pointers = target + tl.multiple_of(at[:, None] * WORDS + word, (1, WIDTH * WORDS))
    tl.store(pointers, values, whole[:, None])
    if RAGGED and (program(WIDE) + 1) * (LANES * WIDTH) > total:
        tl.store(pointers, values, (first[:, None] + WIDTH > total) & (first[:, None] + word < total))


@triton.jit
def transpose(
    source: tl.tensor, target: tl.tensor, extents: tl.tuple, q_extent: int, p_extent: int,
    reads: tl.tuple, writes: tl.tuple, TILE_Q: tl.constexpr, TILE_P: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """The source runs along the last loop but one, q, and the target along the last, p. Programs follow each other
    along the shorter."""
    down, across = tl.cdiv(q_extent, TILE_Q), tl.cdiv(p_extent, TILE_P)
    tile, is_p_first = program(WIDE) % (down * across), p_extent <= q_extent
    q = tl.where(is_p_first, tile // across, tile % down) * TILE_Q + tl.arange(0, TILE_Q)[:, None]
    p = tl.where(is_p_first, tile % across, tile // down) * TILE_P + tl.arange(0, TILE_P)[None, :]
    counts = counters(program(WIDE) // (down * across), extents) + (q, p)  # noqa: RUF005
    inside = (q < q_extent) & (p < p_extent)
    at, readable = _place(reads, counts, inside)
    tl.store(target + _value(writes[0], counts), tl.load(source + at, readable, 0), inside)
