"""Batch, instance and group norm, in both directions and layouts.

A channel has two sums: forward its mean and its squared deviations, backward those of dy and of dy * (x - mean). From
them come the factors with which a second pass over the data makes the result. One launch may take all three steps.
Or else sums are taken in parts, and they and the factors pass between launches in the workspace.

A batch norm counts as one sample, whose positions are the pixels of all.
"""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import load, load_or, program


@triton.jit
def _tile(
    base: tl.tensor,
    real: tl.tensor,
    first: int,
    end: int,
    channels: int,
    plane: int,
    SIZE: tl.constexpr,
    LAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and the mask. `plane` is given where a channel's positions lie in several."""
    position = first + tl.arange(0, SIZE)
    if LAST:
        offset = position * channels
    elif plane is None:
        offset = position
    else:
        offset = position + position // plane * ((channels - 1) * plane)
    return base[:, None] + offset[None, :], real[:, None] & (position < end)[None, :]


@triton.jit
def _merge(
    sums: tl.tensor,
    real: tl.tensor,
    channels: int,
    positions: int,
    parts: int,
    part_size: int,
    MERGED: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of all parts. `sums` points at each channel's first."""
    first, second = tl.zeros((real.shape[0], MERGED), tl.float32), tl.zeros((real.shape[0], MERGED), tl.float32)
    for turn in tl.static_range(1 if BACKWARD else 2):
        if turn:
            mean = tl.sum(first, 1) / positions
        for start in range(0, parts, MERGED):
            part = start + tl.arange(0, MERGED)[None, :]
            at, mask = sums[:, None] + part * 2 * channels, real[:, None] & (part < parts)
            count = tl.where(part < parts, tl.minimum(part_size, positions - part * part_size), 0)
            own = load(at, mask)
            if BACKWARD:
                first, second = first + own, second + load(at + channels, mask)
            elif turn:
                second += load(at + channels, mask) + count * (own - mean[:, None]) * (own - mean[:, None])
            else:
                first += count * own
    return tl.sum(first, 1) if BACKWARD else mean, tl.sum(second, 1)


@triton.jit
def norm_channels(
    x: tl.tensor, dy: tl.tensor, result: tl.tensor, weight: tl.tensor, bias: tl.tensor, mean: tl.tensor,
    rstd: tl.tensor, running_mean: tl.tensor, running_var: tl.tensor, dweight: tl.tensor, dbias: tl.tensor,
    sums: tl.tensor, factors: tl.tensor, eps: float, momentum: float, channels: int, group: int, positions: int,
    plane: int, parts: int, part_size: int, summed_parts: int, summed_size: int, BACKWARD: tl.constexpr,
    TRAINING: tl.constexpr, LAST: tl.constexpr, SUM: tl.constexpr, FINISH: tl.constexpr, APPLY: tl.constexpr,
    GROUPED: tl.constexpr, TILE_C: tl.constexpr, TILE_P: tl.constexpr, UNROLL: tl.constexpr, MERGED: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a part of the positions of some channels: with GROUPED, those of one group. `dweight` and `dbias`
    get a row for each sample."""
    number = program(WIDE)
    if APPLY and not SUM:  # what was read last may still be in L2
        number = tl.num_programs(0) - 1 - number
    block_size = group if GROUPED else TILE_C
    blocks = tl.cdiv(channels, block_size)
    if LAST:
        block, part = number % blocks, number // blocks % parts
    else:
        block, part = number // parts % blocks, number % parts
    sample, channel = number // (blocks * parts), block * block_size + tl.arange(0, TILE_C)
    real = tl.arange(0, TILE_C) < group if GROUPED else channel < channels
    own = sample * channels + channel
    base = sample * positions * channels + channel if LAST else own * (positions if plane is None else plane)
    start = part * part_size
    end = tl.minimum(start + part_size, positions)

    if not TRAINING:
        centre = load(running_mean + channel, real)
    elif BACKWARD:
        centre = load(mean + own // group, real)

    if SUM:
        if not BACKWARD:  # deviations from a mean that is nearly right lose no digits, however far the data is from 0
            at, mask = _tile(base, real, start, end, channels, plane, TILE_P, LAST)
            centre = tl.sum(load(x + at, mask), 1) / tl.minimum(end - start, TILE_P)
        firsts, seconds = tl.zeros((TILE_C, TILE_P), tl.float32), tl.zeros((TILE_C, TILE_P), tl.float32)
        for position in range(start, end, TILE_P * UNROLL):
            for turn in tl.static_range(UNROLL):
                at, mask = _tile(base, real, position + turn * TILE_P, end, channels, plane, TILE_P, LAST)
                deviation = tl.where(mask, load(x + at, mask) - centre[:, None], 0)
                term = load(dy + at, mask) if BACKWARD else deviation
                firsts, seconds = firsts + term, seconds + term * deviation
        first, second = tl.sum(firsts, 1), tl.sum(seconds, 1)
        if not BACKWARD:
            first, second = centre + first / (end - start), second - first * first / (end - start)
        if not FINISH:
            kept = sums + (sample * parts + part) * 2 * channels + channel
            tl.store(kept, first, real)
            tl.store(kept + channels, second, real)
    elif FINISH and sums is not None:
        kept = sums + sample * summed_parts * 2 * channels + channel
        first, second = _merge(kept, real, channels, positions, summed_parts, summed_size, MERGED, BACKWARD)

    leads = real & (part == 0)
    if FINISH:
        scale, count = load_or(weight, channel, real, 1.0), 1.0 * positions * group
        if not TRAINING:
            inverse = tl.rsqrt(load(running_var + channel, real) + eps.to(tl.float32))
        elif BACKWARD:
            inverse = load(rstd + own // group, real)
        else:
            centre = first
            if GROUPED:
                centre = tl.sum(tl.where(real, first, 0)) / group + tl.zeros_like(first)
                second += positions * (first - centre) * (first - centre)
                second = tl.sum(tl.where(real, second, 0)) + tl.zeros_like(first)
            second = tl.where(second < 0, 0, second)
            inverse = tl.rsqrt(second / count + eps.to(tl.float32))
        slope, offset = tl.zeros_like(scale), tl.zeros_like(scale)
        if BACKWARD:
            if dweight is not None:
                tl.store(dweight + own, second * inverse, leads)
            if dbias is not None:
                tl.store(dbias + own, first, leads)
            if TRAINING:
                first, second = first * scale, second * scale
                if GROUPED:
                    first, second = tl.sum(tl.where(real, first, 0)), tl.sum(tl.where(real, second, 0))
                slope, offset = -second / count * inverse * inverse * inverse, -first / count * inverse
        else:
            tl.store(mean + own // group, centre, leads & (channel % group == 0))
            tl.store(rstd + own // group, inverse, leads & (channel % group == 0))
            offset = load_or(bias, channel, real, 0.0)
            if TRAINING:
                slope = second / (count - 1)  # forward, it carries the running variance's new term
        scale *= inverse
    if factors is not None:
        kept = factors + sample * 4 * channels + channel
        if FINISH:
            tl.store(kept, centre, real)
            tl.store(kept + channels, scale, real)
            tl.store(kept + 2 * channels, slope, real)
            tl.store(kept + 3 * channels, offset, real)
        else:
            centre, scale = load(kept, real), load(kept + channels, real)
            slope, offset = load(kept + 2 * channels, real), load(kept + 3 * channels, real)

    if APPLY:
        if TRAINING and running_mean is not None:  # in the last launch, so that a plan that fails has not done it
            share = momentum.to(tl.float32)
            tl.store(running_mean + channel, (1 - share) * load(running_mean + channel, leads) + share * centre, leads)
            tl.store(running_var + channel, (1 - share) * load(running_var + channel, leads) + share * slope, leads)
        steps = tl.cdiv(end - start, TILE_P * UNROLL)
        for step in range(steps):
            position = start + (steps - 1 - step) * (TILE_P * UNROLL)
            to, inside = _tile(base, real, position, end, channels, plane, TILE_P * UNROLL, LAST)
            if BACKWARD:
                value = load(dy + to, inside) * scale[:, None]
                if TRAINING:
                    value += (load(x + to, inside) - centre[:, None]) * slope[:, None] + offset[:, None]
            else:
                value = (load(x + to, inside) - centre[:, None]) * scale[:, None] + offset[:, None]
            tl.store(result + to, value, inside)
