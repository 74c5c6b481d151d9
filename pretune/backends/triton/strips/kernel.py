"""Resizing and adaptive averages, by walking down strips of rows. Each row of the source is loaded once.

Along an axis, each element of the "fine" tensor is linked to one element of the "coarse" tensor, or to two that adjoin.
The fine one is a resizing's y, or a pooling's x. An `axis` is its fine size, its coarse size, and a resizing's step.
A strip's columns run over all axes but the height, so what is worked out for a column serves all its rows.
"""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import coordinates, program


@triton.jit
def _coordinate(fine: tl.tensor, step: float, MODE: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """HALF is 0.5 where coordinates are those of the elements' centres."""
    return tl.fma(tl.cast(fine, tl.float32) + HALF, step, -HALF if MODE == "linear" else 0.0)


@triton.jit
def link(
    fine: tl.tensor, axis: tl.tuple, MODE: tl.constexpr, HALF: tl.constexpr, last: tl.tensor = None
) -> tuple[tl.tensor, ...]:
    """The two coarse elements, which may be the same one, and their weights. `last` saves a division: it is the
    first of the two for the fine element before this one."""
    fines, coarses, step = axis
    if MODE == "average":
        before = fine * coarses // fines if last is None else last + ((last + 1) * fines <= fine * coarses)
        after = before + ((before + 1) * fines < (fine + 1) * coarses)
        own, share = 1.0, tl.where(after == before, 0.0, 1.0)
    else:
        at = tl.maximum(_coordinate(fine, step, MODE, HALF), 0.0)
        before = tl.minimum(at.to(tl.int32), coarses - 1)
        if MODE == "linear":
            after, own, share = tl.minimum(before + 1, coarses - 1), 1 - (at - before), at - before
        else:
            after, own, share = before, 1.0, 0.0
    return before, after, own, share


@triton.jit
def _start(coarse: tl.tensor, axis: tl.tuple, MODE: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """The first fine element whose coordinate is at least this."""
    fines, coarses, step = axis
    if MODE == "average":
        fine = tl.cdiv(coarse * fines, coarses)
    else:
        centre = coarse + (HALF if MODE == "linear" else 0.0)
        guess = tl.where(centre > 0, centre / step - HALF - 1, 0.0)
        fine = tl.minimum(tl.maximum(guess, 0.0), fines).to(tl.int32)
        for _ in tl.static_range(3):  # the guess is a little short, whichever way it was rounded
            fine += _coordinate(fine, step, MODE, HALF) < coarse
    return tl.where(coarse < coarses, tl.minimum(fine, fines), fines)


@triton.jit
def first_linked(coarse: tl.tensor, axis: tl.tuple, MODE: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    if MODE == "average":
        fine = coarse * axis[0] // axis[1]
    else:
        fine = _start(coarse - 1 if MODE == "linear" else coarse, axis, MODE, HALF)
    return fine


@triton.jit
def weight(
    fine: tl.tensor, coarse: tl.tensor, axis: tl.tuple, MODE: tl.constexpr, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Their link's weight, and whether they have one. Where they have none, a NaN must not pass."""
    before, after, own, share = link(fine, axis, MODE, HALF)
    is_linked = ((before == coarse) | (after == coarse)) & (fine < axis[0])
    return tl.where(before == coarse, own, 0.0) + tl.where(after == coarse, share, 0.0), is_linked


@triton.jit
def _scale(coarse: tl.tensor, axis: tl.tuple, MODE: tl.constexpr) -> tl.tensor:
    """A factor of all this element's weights."""
    count = _start(coarse + 1, axis, MODE, 0.0) - first_linked(coarse, axis, MODE, 0.0) if MODE == "average" else 1
    return 1.0 / count


@triton.jit
def _window(
    index: tl.tensor, axis: tl.tuple, TAPS: tl.constexpr, SPREADS: tl.constexpr, MODE: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """The first of TAPS elements of the source that hold all of this one's terms, moved to lie inside it."""
    first = link(index, axis, MODE, HALF)[0] if SPREADS else first_linked(index, axis, MODE, HALF)
    return tl.maximum(tl.minimum(first, (axis[1] if SPREADS else axis[0]) - TAPS), 0)


@triton.jit
def _term(
    index: tl.tensor, source: tl.tensor, axis: tl.tuple, SPREADS: tl.constexpr, MODE: tl.constexpr, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weight of that element of the source in this one of the result, and whether it is a term at all."""
    fine, coarse = (index, source) if SPREADS else (source, index)
    share, is_linked = weight(fine, coarse, axis, MODE, HALF)
    return share * _scale(coarse, axis, MODE), is_linked


@triton.jit
def _row(windows: tl.tensor, terms: tl.tuple) -> tl.tensor:
    """A row of the source, brought to the result's columns."""
    total = tl.zeros(windows.shape, tl.float32)
    for term in tl.static_range(len(terms)):
        offset, share, is_linked = terms[term]
        total = tl.where(is_linked, total + tl.load(windows + offset).to(tl.float32) * share, total)
    return total


@triton.jit
def _put(
    to: tl.tensor, mask: tl.tensor, sums: tl.tensor, terms: tl.tuple, scale: tl.tensor, LANES: tl.constexpr
) -> None:
    """Store a coarse row. If the lanes' axis were kept, Triton would pass every load through shared memory."""
    if LANES:
        sums = tl.sum(tl.where(terms[0][2], sums * terms[0][1], 0.0), 1)
        to, mask = tl.reshape(to, sums.shape), tl.reshape(mask, (sums.shape[0], 1))
    tl.store(to, sums * scale, mask)


@triton.jit
def strips(
    source: tl.tensor, result: tl.tensor, outer: int, inner: int, fine_d: int, fine_h: int, fine_w: int, coarse_d: int,
    coarse_h: int, coarse_w: int, step_d: float, step_h: float, step_w: float, strip: int, SPREADS: tl.constexpr,
    MODE: tl.constexpr, HALF: tl.constexpr, TAPS_D: tl.constexpr, TAPS_W: tl.constexpr, LANES: tl.constexpr,
    VECTOR: tl.constexpr, CHANNELS: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A program has `strip` coarse rows of some columns. It SPREADS them to fine rows, or else collects those.

    A column's window along the other axes is one thread's. Or, with LANES, threads share it in whole VECTORs, and sum
    it only when a coarse row is complete. A tile is [COLUMNS, lanes, CHANNELS]. Each of the `terms` is an offset in the
    window, its weight, and whether it counts.
    """
    depth, height, width = (fine_d, coarse_d, step_d), (fine_h, coarse_h, step_h), (fine_w, coarse_w, step_w)
    new_d, new_h, new_w = (fine_d, fine_h, fine_w) if SPREADS else (coarse_d, coarse_h, coarse_w)
    old_d, old_h, old_w = (coarse_d, coarse_h, coarse_w) if SPREADS else (fine_d, fine_h, fine_w)
    number, across = program(WIDE), tl.cdiv(coarse_h, strip)
    top, column = number % across * strip, number // across * COLUMNS + tl.arange(0, COLUMNS)[:, None, None]
    bottom = tl.minimum(top + strip, coarse_h)
    sample, d, w, channel = coordinates(column, new_d, new_w, inner // CHANNELS)
    channel = channel * CHANNELS + tl.arange(0, CHANNELS)[None, None, :]
    to, real = result + (((sample * new_d + d) * new_h * new_w + w) * inner + channel), sample < outer
    first_d = _window(d, depth, TAPS_D, SPREADS, MODE, HALF)
    first_w = _window(w, width, TAPS_W, SPREADS, MODE, HALF) // VECTOR * VECTOR
    corner = ((tl.minimum(sample, outer - 1) * old_d + first_d) * old_h * old_w + first_w) * inner + channel
    windows, terms, lane = source + corner, (), tl.arange(0, TAPS_D * TAPS_W if LANES else 1)[None, :, None]
    for turn in tl.static_range(1 if LANES else TAPS_D * TAPS_W):
        tap = lane if LANES else turn
        by_d, has_d = _term(d, first_d + tap // TAPS_W, depth, SPREADS, MODE, HALF)
        by_w, has_w = _term(w, first_w + tap % TAPS_W, width, SPREADS, MODE, HALF)
        terms += (((tap // TAPS_W * old_h * old_w + tap % TAPS_W) * inner, by_d * by_w, has_d & has_w),)
    old_row, new_row, end = old_w * inner, new_w * inner, _start(bottom, height, MODE, HALF)

    if SPREADS:
        row = tl.where(top > 0, _start(top, height, MODE, HALF), 0)
        before, after, own, share = link(row, height, MODE, HALF)
        upper = _row(windows + top * old_row, terms) * _scale(top, height, MODE)
        for first in range(top, bottom, UNROLL):
            rows = (upper,)
            for turn in tl.static_range(UNROLL):
                following = tl.minimum(first + turn + 1, coarse_h - 1)
                rows += (_row(windows + following * old_row, terms) * _scale(following, height, MODE),)
            for turn in tl.static_range(UNROLL):
                while (row < end) & (before == first + turn):
                    values = rows[turn] * own
                    if MODE != "nearest":
                        values = tl.where(MODE == "linear" or after > before, values + rows[turn + 1] * share, values)
                    tl.store(to + row * new_row, values, real)
                    row += 1
                    before, after, own, share = link(row, height, MODE, HALF, before)
            upper = rows[UNROLL]
    else:
        upper = tl.zeros((COLUMNS, lane.shape[1], CHANNELS), tl.float32)
        lower, held = upper, top - 1  # `upper` has the sums of that coarse row, and `lower` those of the next
        for first in range(first_linked(top, height, MODE, HALF), end, UNROLL):
            rows = ()
            for turn in tl.static_range(UNROLL):
                at = windows + tl.minimum(first + turn, end - 1) * old_row
                if LANES:
                    rows += (tl.load(at + terms[0][0], (lane // TAPS_W < fine_d) & (lane % TAPS_W < fine_w)),)
                else:
                    rows += (_row(at, terms),)
            for turn in tl.static_range(UNROLL):
                if first + turn < end:
                    before, after, own, share = link(first + turn, height, MODE, HALF, held)
                    if held < before:
                        _put(to + held * new_row, real & (held >= top), upper, terms, _scale(held, height, MODE), LANES)
                        upper, lower, held = lower, tl.zeros_like(lower), held + 1
                    values = rows[turn].to(tl.float32)
                    upper += values * tl.where(after > before, own, own + share)
                    if MODE != "nearest":
                        lower = tl.where(after > before, lower + values * share, lower)
        _put(to + held * new_row, real & (held >= top), upper, terms, _scale(held, height, MODE), LANES)
        if held + 1 < bottom:
            _put(to + (held + 1) * new_row, real, lower, terms, _scale(held + 1, height, MODE), LANES)
