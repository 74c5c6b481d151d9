"""Pooling over large or adaptive windows. A maximum has `indices`, whose pointer may be null.

An AXIS is its window, stride, and padding before and after; or None where the windows are adaptive. With WHOLE, the
one window is the whole plane.
"""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import coordinates, flat, load, offsets, real_of, sources, store, tile


@triton.jit
def _window(
    output: tl.tensor, size: int, outputs: int, AXIS: tl.constexpr, COUNT_PADDING: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Along one axis: its first element, the one after its last, and its factor of an average's count."""
    if AXIS is None:
        start, stop = output * size // outputs, tl.cdiv((output + 1) * size, outputs)
    else:
        start = output * AXIS[1] - AXIS[2]
        stop = tl.minimum(start + AXIS[0], size + AXIS[3])
    first, end = tl.maximum(start, 0), tl.minimum(stop, size)
    return first, end, stop - start if COUNT_PADDING else end - first


@triton.jit
def _reader(
    index: tl.tensor, tap: int, size: int, outputs: int, AXIS: tl.constexpr, COUNT_PADDING: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Along one axis: an output that may read this element, whether it does, and its factor of the count."""
    if AXIS is None:
        output = index * outputs // size + tap
    else:
        output = tl.maximum(index + AXIS[2] - AXIS[0] + AXIS[1], 0) // AXIS[1] + tap
    first, end, count = _window(output, size, outputs, AXIS, COUNT_PADDING)
    return output, (output < outputs) & (first <= index) & (index < end), tl.maximum(count, 1)


@triton.jit
def pool_windows(
    x: tl.tensor, y: tl.tensor, indices: tl.tensor, channels: int, positions: int, source_positions: int,
    depth: int, height: int, width: int, source_depth: int, source_height: int, source_width: int,
    taps_d: int, taps_h: int, taps_w: int, AXIS_D: tl.constexpr, AXIS_H: tl.constexpr, AXIS_W: tl.constexpr,
    WHOLE: tl.constexpr, COUNT_PADDING: tl.constexpr, LAST: tl.constexpr,
    TILE_C: tl.constexpr, TILE_P: tl.constexpr, LANES: tl.constexpr, UNROLL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's first axis has LANES of a window's elements."""
    channel, position = tile(channels, positions, TILE_C, TILE_P, LAST, WIDE)
    channel, position = channel[None, :, :], position[None, :, :]
    inside = (channel < channels) & (position < positions)
    sample, d, h, w = coordinates(position, depth, height, width)
    sizes = (source_depth, source_height, source_width)
    first_d, end_d, count_d = _window(d, source_depth, depth, AXIS_D, COUNT_PADDING)
    first_h, end_h, count_h = _window(h, source_height, height, AXIS_H, COUNT_PADDING)
    first_w, end_w, count_w = _window(w, source_width, width, AXIS_W, COUNT_PADDING)
    real: tl.constexpr = real_of(x.dtype)
    nothing: tl.constexpr = 0.0 if indices is None else -float("inf")
    held = tl.full((LANES, TILE_P, TILE_C), nothing, real)
    where = tl.zeros(held.shape, position.dtype) + flat(0, first_d, first_h, first_w, sizes)
    plane, taps = source_depth * source_height * source_width, taps_d * taps_h * taps_w
    for start in range(0, taps, LANES * UNROLL):
        for turn in tl.static_range(UNROLL):
            pixel = start + turn * LANES + tl.arange(0, LANES)[:, None, None]
            mask = inside & (pixel < taps)
            if not WHOLE:
                _, tap_d, tap_h, tap_w = coordinates(pixel, taps_d, taps_h, taps_w)
                mask &= (first_d + tap_d < end_d) & (first_h + tap_h < end_h) & (first_w + tap_w < end_w)
                pixel = flat(0, first_d + tap_d, first_h + tap_h, first_w + tap_w, sizes)
            at = offsets(channel, sample * plane + pixel if LAST else pixel, channels, source_positions, LAST)
            values = load(x + at, mask, nothing)
            if indices is None:
                held += values
            else:
                wins = (values > held) | (values != values)
                held, where = tl.where(wins, values, held), tl.where(wins, pixel, where)
    to = offsets(channel, position, channels, positions, LAST)
    if indices is None:
        tl.store(y + to, tl.sum(held, 0, keep_dims=True) / (count_d * count_h * count_w), inside)
    else:
        last_nan = tl.max(tl.where(held != held, where, -1), 0, keep_dims=True)
        best = tl.max(tl.where(held != held, -float("inf"), held), 0, keep_dims=True)
        first_best = tl.min(tl.where(held == best, where, plane), 0, keep_dims=True)
        tl.store(y + to, tl.where(last_nan < 0, best, float("nan")), inside)
        if indices.to(tl.int64) != 0:
            tl.store(indices + to, tl.where(last_nan < 0, first_best, last_nan), inside)


@triton.jit
def pool_gradient(
    y: tl.tensor, indices: tl.tensor, x: tl.tensor, channels: int, positions: int, source_positions: int,
    depth: int, height: int, width: int, source_depth: int, source_height: int, source_width: int,
    taps_d: int, taps_h: int, taps_w: int, AXIS_D: tl.constexpr, AXIS_H: tl.constexpr, AXIS_W: tl.constexpr,
    WHOLE: tl.constexpr, COUNT_PADDING: tl.constexpr, LAST: tl.constexpr,
    TILE_C: tl.constexpr, TILE_P: tl.constexpr, UNROLL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """An axis's `taps` bound the windows that hold one element."""
    channel, position = tile(channels, positions, TILE_C, TILE_P, LAST, WIDE)
    sample, d, h, w = coordinates(tl.minimum(position, positions - 1), depth, height, width)
    planes, stride, readable = sources(y, channel, channels, source_positions, LAST)
    real: tl.constexpr = real_of(x.dtype)
    taps, total = taps_d * taps_h * taps_w, tl.zeros((TILE_P, TILE_C), real)
    for start in range(0, taps, UNROLL):
        for turn in tl.static_range(UNROLL):
            if WHOLE:
                at, mask, count = sample * stride if LAST else 0, readable, tl.cast(width, real)
            else:
                _, tap_d, tap_h, tap_w = coordinates(start + turn, taps_d, taps_h, taps_w)
                at_d, has_d, count_d = _reader(d, tap_d, depth, source_depth, AXIS_D, COUNT_PADDING)
                at_h, has_h, count_h = _reader(h, tap_h, height, source_height, AXIS_H, COUNT_PADDING)
                at_w, has_w, count_w = _reader(w, tap_w, width, source_width, AXIS_W, COUNT_PADDING)
                at = flat(sample, at_d, at_h, at_w, (source_depth, source_height, source_width)) * stride
                mask = readable & (has_d & has_h & has_w & (start + turn < taps))
                count = (count_d * count_h * count_w).to(real)
            if indices is None:
                total += load(planes + at, mask) * (1 / count)
            else:
                chosen = tl.load(sources(indices, channel, channels, source_positions, LAST)[0] + at, mask, -1)
                total += tl.where(
                    chosen.to(position.dtype) == flat(0, d, h, w, (depth, height, width)), load(planes + at, mask), 0
                )
    store(x, total, channel, position, channels, positions, LAST)
