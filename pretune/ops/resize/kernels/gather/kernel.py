"""Resizing in both directions. Each element of the result gathers its terms, so a gradient repeats bit for bit."""

import triton
import triton.language as tl

from pretune.backends.triton.strips.kernel import first_linked, link, weight
from pretune.backends.triton.tiles import coordinates, flat, load, sources, store, tile


@triton.jit
def _term(
    index: tl.tensor, tap: int, axis: tl.tuple, SPREADS: tl.constexpr, MODE: tl.constexpr, HALF: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Along one axis: an index of the source, its weight, and whether it is a term at all."""
    if SPREADS:
        before, after, own, share = link(index, axis, MODE, HALF)
        source, by, counts = tl.where(tap == 0, before, after), tl.where(tap == 0, own, share), True
    else:
        source = first_linked(index, axis, MODE, HALF) + tap
        by, counts = weight(source, index, axis, MODE, HALF)
    return source, by, counts


@triton.jit
def resize(
    source: tl.tensor, result: tl.tensor, channels: int, positions: int, source_positions: int,
    depth: int, height: int, width: int, source_depth: int, source_height: int, source_width: int,
    step_d: float, step_h: float, step_w: float, taps_d: int, taps_h: int, taps_w: int,
    SPREADS: tl.constexpr, MODE: tl.constexpr, HALF: tl.constexpr, LAST: tl.constexpr,
    TILE_C: tl.constexpr, TILE_P: tl.constexpr, UNROLL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """The forward pass SPREADS. An axis's `taps` bound its terms."""
    channel, position = tile(channels, positions, TILE_C, TILE_P, LAST, WIDE)
    sample, d, h, w = coordinates(tl.minimum(position, positions - 1), depth, height, width)
    planes, stride, real = sources(source, channel, channels, source_positions, LAST)
    new, old = (depth, height, width), (source_depth, source_height, source_width)
    fine, coarse = (new, old) if SPREADS else (old, new)
    taps, total = taps_d * taps_h * taps_w, tl.zeros((TILE_P, TILE_C), tl.float32)
    for start in range(0, taps, UNROLL):
        for turn in tl.static_range(UNROLL):
            _, tap_d, tap_h, tap_w = coordinates(start + turn, taps_d, taps_h, taps_w)
            at_d, by_d, has_d = _term(d, tap_d, (fine[0], coarse[0], step_d), SPREADS, MODE, HALF)
            at_h, by_h, has_h = _term(h, tap_h, (fine[1], coarse[1], step_h), SPREADS, MODE, HALF)
            at_w, by_w, has_w = _term(w, tap_w, (fine[2], coarse[2], step_w), SPREADS, MODE, HALF)
            mask = real & has_d & has_h & has_w & (start + turn < taps)
            total += load(planes + flat(sample, at_d, at_h, at_w, old) * stride, mask) * (by_d * by_h * by_w)
    store(result, total, channel, position, channels, positions, LAST)
