"""Resizing in both directions. Each element of the result gathers its terms, so a gradient repeats bit for bit."""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import coordinates, load, offsets, sources, tile


@triton.jit
def _place(
    in_y: tl.tensor, step: float, size: int, LINEAR: tl.constexpr, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Along one axis: the element of x at or before that of y, and how far beyond it that lies."""
    at = (in_y.to(tl.float32) + HALF) * step
    if LINEAR:
        at = tl.maximum(at - HALF, 0.0)
    before = tl.minimum(at.to(tl.int32), size - 1)
    return before, at - before


@triton.jit
def _first(
    index: tl.tensor,
    step: float,
    source_size: int,
    size: int,
    BACKWARD: tl.constexpr,
    LINEAR: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """Backward, the first element of y that reads this one of x. Forward, the index itself."""
    if BACKWARD:
        lowest, half = index - 1 if LINEAR else index, HALF if LINEAR else 0.0
        guess = tl.where(lowest + half > 0, (lowest + half) / step - HALF - 1, 0.0)
        index = tl.minimum(tl.maximum(guess, 0.0), source_size).to(index.dtype)
        for _ in tl.static_range(3):  # the guess is a little short, whichever way it was rounded
            index += (index.to(tl.float32) + HALF) * step - half < lowest
    return index


@triton.jit
def _term(
    index: tl.tensor,
    first: tl.tensor,
    tap: int,
    step: float,
    source_size: int,
    size: int,
    BACKWARD: tl.constexpr,
    LINEAR: tl.constexpr,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Along one axis: an index of the source, its weight, and whether it is a term at all."""
    if BACKWARD:
        source = first + tap
        before, share = _place(source, step, size, LINEAR, HALF)
        counts, weight = before == index, 1.0
        if LINEAR:
            is_after = tl.minimum(before + 1, size - 1) == index
            counts, weight = counts | is_after, tl.where(counts, 1 - share, 0) + tl.where(is_after, share, 0)
        counts &= source < source_size
    else:
        before, share = _place(index, step, source_size, LINEAR, HALF)
        source, counts = tl.minimum(before + tap, source_size - 1), True
        weight = tl.where(tap == 0, 1 - share, share) if LINEAR else 1.0
    return source, weight, counts


@triton.jit
def resize(
    source: tl.tensor, result: tl.tensor, channels: int, positions: int, source_positions: int,
    depth: int, height: int, width: int, source_depth: int, source_height: int, source_width: int,
    step_d: float, step_h: float, step_w: float, taps_d: int, taps_h: int, taps_w: int,
    BACKWARD: tl.constexpr, LINEAR: tl.constexpr, HALF: tl.constexpr, LAST: tl.constexpr,
    TILE_C: tl.constexpr, TILE_P: tl.constexpr, UNROLL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """HALF is 0.5 where coordinates are those of the elements' centres. An axis's `taps` bound its terms."""
    channel, position = tile(channels, positions, TILE_C, TILE_P, LAST, WIDE)
    channel, position = channel[None, :], position[:, None]
    sample, d, h, w = coordinates(tl.minimum(position, positions - 1), depth, height, width)
    planes, stride, real = sources(source, channel, channels, source_positions, LAST)
    first_d = _first(d, step_d, source_depth, depth, BACKWARD, LINEAR, HALF)
    first_h = _first(h, step_h, source_height, height, BACKWARD, LINEAR, HALF)
    first_w = _first(w, step_w, source_width, width, BACKWARD, LINEAR, HALF)
    taps, total = taps_d * taps_h * taps_w, tl.zeros((TILE_P, TILE_C), tl.float32)
    for start in range(0, taps, UNROLL):
        for turn in tl.static_range(UNROLL):
            tap = start + turn
            _, tap_d, tap_h, tap_w = coordinates(tap, taps_d, taps_h, taps_w)
            at_d, by_d, has_d = _term(d, first_d, tap_d, step_d, source_depth, depth, BACKWARD, LINEAR, HALF)
            at_h, by_h, has_h = _term(h, first_h, tap_h, step_h, source_height, height, BACKWARD, LINEAR, HALF)
            at_w, by_w, has_w = _term(w, first_w, tap_w, step_w, source_width, width, BACKWARD, LINEAR, HALF)
            at = ((sample * source_depth + at_d) * source_height + at_h) * source_width + at_w
            values = load(planes + at * stride, real & has_d & has_h & has_w & (tap < taps))
            total += values * (by_d * by_h * by_w)
    inside = (channel < channels) & (position < positions)
    tl.store(result + offsets(channel, position, channels, positions, LAST), total, inside)
