"""Depthwise convolutions, channels last. Tiles, windows and TERMS are as in `direct`.

A lane keeps one channel and its filter, and takes tile after tile. Lanes run over the channels and then over `slots`,
so none is idle whatever the number of channels. A program's warps have the same channels of neighbouring tiles.
"""

# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from pretune.backends.triton.tiles import columns_of, coordinates, joined, load, picked, program


@triton.jit
def _lanes(CHANNELS: tl.constexpr, WARP: tl.constexpr, WARPS: tl.constexpr, WIDE: tl.constexpr) -> tl.tuple:
    """Each one's channel and first tile."""
    lane = tl.arange(0, WARP * WARPS)
    flat = program(WIDE) * WARP + lane % WARP
    channel = tl.max_contiguous(tl.multiple_of(flat % CHANNELS, WARP // 32), WARP // 32)
    return channel, tl.max_constancy(flat // CHANNELS * WARPS + lane // WARP, WARP // 32)


@triton.jit
def _box(
    tensor: tl.tensor, channel: tl.tensor, sample: tl.tensor, h: tl.tensor, w: tl.tensor, real: tl.tensor,
    height: int, width: int, AT_H: tl.constexpr, AT_W: tl.constexpr, COUNT: tl.constexpr, CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The pointers of the elements at those distances from a pixel, and which are inside the tensor. Along a row they
    differ by constants, which cost no instruction."""
    again, _, down, across = coordinates(tl.arange(0, COUNT), 1, len(AT_H), len(AT_W))
    down, across = picked(down, AT_H), picked(across, AT_W)
    corner = tensor + (((sample * height + h) * width + w) * CHANNELS + channel)
    rows, columns = tl.where(real, h, -(1 << 30))[:, None] + down, w[:, None] + across
    inside = columns.to(tl.uint32) < tl.where(rows.to(tl.uint32) < height, width, 0)  # one comparison for each
    return corner[:, None] + down * (width * CHANNELS) + across * CHANNELS, inside & (again[None, :] == 0)


@triton.jit
def depthwise_tiles(
    source: tl.tensor, w: tl.tensor, bias: tl.tensor, result: tl.tensor, slots: int, batch: int,
    height: int, width: int, source_height: int, source_width: int,
    CHANNELS: tl.constexpr, TILE_H: tl.constexpr, TILE_W: tl.constexpr, TILE: tl.constexpr, STEPS: tl.constexpr,
    WINDOW_H: tl.constexpr, WINDOW_W: tl.constexpr, WINDOW: tl.constexpr,
    TAPS: tl.constexpr, WEIGHTS: tl.constexpr, TERMS: tl.constexpr,
    WARP: tl.constexpr, WARPS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Forward, or the data gradient."""
    channel, first = _lanes(CHANNELS, WARP, WARPS, WIDE)
    high, wide = tl.cdiv(height, len(TILE_H)), tl.cdiv(width, len(TILE_W))
    tap = tl.arange(0, WEIGHTS)[None, :]
    weights = columns_of(load(w + channel[:, None] * TAPS + tl.max_contiguous(tap, (1, 1)), tap < TAPS))
    offset = tl.zeros(channel.shape, tl.float32) if bias is None else tl.load(bias + channel).to(tl.float32)
    for start in range(0, batch * high * wide, slots * WARPS):
        sample, _, h, across = coordinates(start + first, 1, high, wide)
        real, sums = (first < slots * WARPS) & (sample < batch), ()
        pointers, inside = _box(
            source, channel, sample, h * STEPS[0], across * STEPS[1], real, source_height, source_width,
            WINDOW_H, WINDOW_W, WINDOW, CHANNELS,
        )  # fmt: skip
        window = columns_of(load(pointers, inside))
        for place in tl.static_range(len(TILE_H) * len(TILE_W)):
            total = offset
            for each in tl.static_range(TAPS):
                if TERMS[place * TAPS + each] >= 0:
                    total += window[TERMS[place * TAPS + each]] * weights[each]
            sums += (total,)
        targets, wanted = _box(
            result, channel, sample, h * len(TILE_H), across * len(TILE_W), real, height, width,
            TILE_H, TILE_W, TILE, CHANNELS,
        )  # fmt: skip
        tl.store(targets, joined(sums, TILE), wanted)


@triton.jit
def depthwise_tiles_filter(
    x: tl.tensor, y: tl.tensor, partial: tl.tensor, slots: int, batch: int,
    height: int, width: int, source_height: int, source_width: int,
    CHANNELS: tl.constexpr, TILE_H: tl.constexpr, TILE_W: tl.constexpr, TILE: tl.constexpr, STEPS: tl.constexpr,
    WINDOW_H: tl.constexpr, WINDOW_W: tl.constexpr, WINDOW: tl.constexpr,
    TAPS: tl.constexpr, WEIGHTS: tl.constexpr, TERMS: tl.constexpr,
    WARP: tl.constexpr, WARPS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """It leaves a partial sum of the filters for each slot."""
    channel, first = _lanes(CHANNELS, WARP, WARPS, WIDE)
    high, wide, totals = tl.cdiv(height, len(TILE_H)), tl.cdiv(width, len(TILE_W)), ()
    for _tap in tl.static_range(TAPS):
        totals += (tl.zeros(channel.shape, tl.float32),)
    for start in range(0, batch * high * wide, slots * WARPS):
        sample, _, h, across = coordinates(start + first, 1, high, wide)
        real = sample < batch
        pointers, inside = _box(
            x, channel, sample, h * STEPS[0], across * STEPS[1], real, source_height, source_width,
            WINDOW_H, WINDOW_W, WINDOW, CHANNELS,
        )  # fmt: skip
        tile, present = _box(
            y, channel, sample, h * len(TILE_H), across * len(TILE_W), real, height, width,
            TILE_H, TILE_W, TILE, CHANNELS,
        )  # fmt: skip
        window, slopes = columns_of(load(pointers, inside)), columns_of(tl.load(tile, present).to(tl.float32))
        rows, columns = tl.where(real, height - h * len(TILE_H), 0), width - across * len(TILE_W)
        for place in tl.static_range(len(TILE_H) * len(TILE_W)):
            counts, sums = place % len(TILE_W) < tl.where(place // len(TILE_W) < rows, columns, 0), ()
            for each in tl.static_range(TAPS):  # past y's edge, 0 would not do: the window may hold an infinity
                total = totals[each] + window[TERMS[place * TAPS + each]] * slopes[place]
                sums += (tl.where(counts, total, totals[each]),)
            totals = sums
    total = tl.sum(tl.reshape(joined(totals, WEIGHTS), (WARPS, WARP, WEIGHTS)), 0)
    flat, tap = program(WIDE) * WARP + tl.arange(0, WARP)[:, None], tl.arange(0, WEIGHTS)[None, :]
    tl.store(partial + flat * TAPS + tap, total, (flat < slots * CHANNELS) & (tap < TAPS))
