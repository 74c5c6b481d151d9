"""Compute each NaN of a convolution's result again, from the definition.

A plan that multiplies by added zeros turns an infinity or NaN in its input into NaN in results that do not depend on
it, and harms no others. A place is a sample and channel, or a filter and channel, and then a pixel or tap.
"""
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from pretune.backends.triton.finish.kernel import ended
from pretune.backends.triton.tiles import coordinates, flat, load, program, real_of


@triton.jit
def _place(offset: tl.tensor, channels: int, sizes: tl.tuple, LAST: tl.constexpr) -> tl.tuple:
    first, d, h, w = coordinates(offset // channels if LAST else offset, sizes[0], sizes[1], sizes[2])
    return first if LAST else first // channels, (offset if LAST else first) % channels, (d, h, w)


@triton.jit
def _offset(
    first: tl.tensor, channel: tl.tensor, at: tl.tuple, channels: int, sizes: tl.tuple, LAST: tl.constexpr
) -> tl.tensor:
    position = flat(first if LAST else first * channels + channel, at[0], at[1], at[2], sizes)
    return position * channels + channel if LAST else position


@triton.jit
def _is_any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def repair(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, result: tl.tensor, bias: tl.tensor, residual: tl.tensor,
    size: int, terms: int, inputs: tl.tuple, outputs: tl.tuple,
    TAPS: tl.constexpr, STRIDE: tl.constexpr, DILATION: tl.constexpr, PAD: tl.constexpr, DIRECTION: tl.constexpr,
    GROUPS: tl.constexpr, CHANNELS: tl.constexpr, FILTERS: tl.constexpr, LAST: tl.constexpr,
    ACTIVATION: tl.constexpr, NEGATIVE_SLOPE: tl.constexpr, RESIDUAL: tl.constexpr,
    TILE: tl.constexpr, RUN: tl.constexpr, TERMS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Each RUN of a TILE of the result that holds a NaN is summed, TERMS at a time. CHANNELS and FILTERS are a
    group's."""
    start = program(WIDE) * TILE
    tile = result + start + tl.arange(0, TILE)
    # With no mask, a whole tile is loaded in vectors whatever the size.
    if start + TILE <= size:
        total = tl.sum(tl.load(tile).to(real_of(result.dtype)))
    else:
        total = tl.sum(load(tile, tl.arange(0, TILE) < size - start))
    for run in range(start, tl.where(total != total, tl.minimum(start + TILE, size), 0), RUN):
        offset = run + tl.arange(0, RUN)[:, None]
        seen = load(result + offset, offset < size)
        wanted = seen != seen
        sums, done, goes_on = tl.zeros((RUN, TERMS), total.dtype), terms * 0, _is_any(wanted)
        while goes_on:
            term = done + tl.arange(0, TERMS)[None, :]
            if DIRECTION == "forward":
                sample, made, pixel = _place(offset, GROUPS * FILTERS, outputs, LAST)
                _, channel, tap = _place(term, CHANNELS, TAPS, LAST)
            elif DIRECTION == "backward_data":
                sample, channel, pixel = _place(offset, GROUPS * CHANNELS, inputs, LAST)
                _, made, tap = _place(term, FILTERS, TAPS, LAST)
                made, channel = channel // CHANNELS * FILTERS + made, channel % CHANNELS
            else:
                made, channel, tap = _place(offset, CHANNELS, TAPS, LAST)
                sample, _, pixel = _place(term, 1, outputs, LAST)
            inside, in_x, in_y = wanted & (term < terms), (), ()
            for axis in tl.static_range(3):
                reach = tap[axis] * DILATION[axis] - PAD[axis]
                in_y += ((pixel[axis] - reach) // STRIDE[axis] if DIRECTION == "backward_data" else pixel[axis],)
                in_x += (in_y[axis] * STRIDE[axis] + reach,)
                if DIRECTION == "backward_data":
                    inside &= (in_x[axis] == pixel[axis]) & (in_y[axis] >= 0) & (in_y[axis] < outputs[axis])
                else:
                    inside &= (in_x[axis] >= 0) & (in_x[axis] < inputs[axis])
            of_x = x + _offset(sample, made // FILTERS * CHANNELS + channel, in_x, GROUPS * CHANNELS, inputs, LAST)
            of_w = w + _offset(made, channel, tap, CHANNELS, TAPS, LAST)
            of_y = y + _offset(sample, made, in_y, GROUPS * FILTERS, outputs, LAST)
            first, second = (
                of_y if DIRECTION == "backward_data" else of_x,
                of_y if DIRECTION == "backward_filter" else of_w,
            )
            first, second = tl.broadcast(first, second)
            sums += load(first, inside) * load(second, inside)
            done += TERMS
            so_far = tl.sum(sums, 1, keep_dims=True)
            goes_on = (done < terms) & _is_any(wanted & (so_far == so_far))
        values = tl.sum(sums, 1, keep_dims=True)
        if bias is not None:
            columns: tl.constexpr = GROUPS * (FILTERS if DIRECTION == "forward" else CHANNELS)
            values += load(
                bias + _place(offset, columns, outputs if DIRECTION == "forward" else inputs, LAST)[1], wanted
            )
        tl.store(result + offset, ended(values, residual, offset, wanted, ACTIVATION, NEGATIVE_SLOPE, RESIDUAL), wanted)
