"""Pooling in either direction, on tensors seen as [outer, depth, height, width, CHANNELS].

Each thread keeps a tile of the result, LANES channels deep, and reads each element of the source under it once. A
backward tile is whole strides, so which sources meet which result is known when this is compiled: along each axis,
result i meets those from MEETS[2 * i] up to MEETS[2 * i + 1], counted from an origin that moves by STEP with each tile.
"""
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from pretune.backends.triton.tiles import columns_of, coordinates, counters, flat, joined, program, real_of, unsigned


@triton.constexpr_function
def _first(meets: tuple[int, ...], result: int = 0) -> int:
    return meets[2 * result]


@triton.constexpr_function
def _end(meets: tuple[int, ...], result: int = -1) -> int:
    return meets[2 * result + 1]


@triton.constexpr_function
def _narrowed(run: int) -> int:
    """For indices, of which one load or store takes two."""
    return min(run, 2)


@triton.jit
def _meets(MEETS: tl.constexpr, RESULT: tl.constexpr, source: int) -> tl.tensor:
    return (source >= _first(MEETS, RESULT)) & (source < _end(MEETS, RESULT))


@triton.jit
def _merged(held: tl.tensor, place: tl.tensor, value: tl.tensor, at: tl.tensor, MAXIMUM: tl.constexpr) -> tl.tuple:
    """As in PyTorch, the first of equals wins, and the last NaN."""
    wins = (value > held) | (value != value)
    return (tl.where(wins, value, held), tl.where(wins, at, place)) if MAXIMUM else (held + value, place)


@triton.jit
def _is_within(index: tl.tensor, size: int) -> tl.tensor:
    return unsigned(index) < size


@triton.jit
def _row(
    origin: tl.tensor, inside: tl.tensor, left: tl.tensor, width: int, missing: tl.constexpr,
    FIRST: tl.constexpr, END: tl.constexpr, RUN: tl.constexpr, LANES: tl.constexpr, CHANNELS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The pixels from FIRST to END, in loads of RUN. Runs of several are for tensors of one channel."""
    pixels = ()
    for column in tl.static_range(FIRST // RUN * RUN, END, RUN):
        pointers = origin + column * CHANNELS + tl.arange(0, RUN * LANES)[None, :]
        run = tl.load(pointers, inside & _is_within(left + column, width), missing)
        parts = (run,) if RUN == 1 else [each[:, None] for each in columns_of(run)]
        for at in tl.static_range(RUN):
            pixels += (parts[at],)
    return pixels[FIRST % RUN :]


@triton.jit
def _store(
    tensor: tl.tensor, values: tl.tuple, real: tl.tensor, corner: tl.tuple, sizes: tl.tuple,
    TILE: tl.constexpr, RUN: tl.constexpr, LANES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """`tensor` points at the tile's first element."""
    for first in tl.static_range(0, len(values), RUN):
        _, d, h, w = coordinates(first, TILE[0], TILE[1], TILE[2])
        inside = real & (corner[0] + d < sizes[0]) & (corner[1] + h < sizes[1]) & (corner[2] + w < sizes[2])
        pointers = tensor + flat(0, d, h, w, sizes) * CHANNELS + tl.arange(0, RUN * LANES)[None, :]
        tl.store(pointers, values[first] if RUN == 1 else joined(values[first : first + RUN], RUN), inside)


@triton.jit
def _averaged(
    value: tl.tensor, output: tl.tuple, sizes: tl.tuple,
    WINDOW: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr, LIMITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """LIMITS say how far before and after each axis elements count. With None, all of a window's do."""
    count = 1
    for axis in tl.static_range(3):
        if LIMITS is None:
            count *= WINDOW[axis]
        else:
            start = output[axis] * STRIDE[axis] - PAD[axis]
            end = tl.minimum(start + WINDOW[axis], sizes[axis] + LIMITS[2 * axis + 1])
            count *= tl.maximum(end - tl.maximum(start, -LIMITS[2 * axis]), 1)
    return value / count


@triton.jit
def pool(
    source: tl.tensor, result: tl.tensor, indices: tl.tensor, threads: int, tiles: tl.tuple,
    sources: tl.tuple, results: tl.tuple,
    BACKWARD: tl.constexpr, WINDOW: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr, LIMITS: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr, MEETS_D: tl.constexpr, MEETS_H: tl.constexpr, MEETS_W: tl.constexpr,
    LOAD_RUN: tl.constexpr, STORE_RUN: tl.constexpr, LANES: tl.constexpr, CHANNELS: tl.constexpr,
    UNROLL: tl.constexpr, THREADS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A maximum has `indices`, whose pointer may be null. They are held as distances from the tile's `origin` in x."""
    thread = program(WIDE) * THREADS + tl.arange(0, THREADS)[:, None]
    real, channel = thread < threads, thread % (CHANNELS // LANES) * LANES
    outer, front, top, left = counters(thread // (CHANNELS // LANES), tiles)
    corner = (front * TILE[0], top * TILE[1], left * TILE[2])
    front, top, left = front * STEP[0], top * STEP[1], left * STEP[2]
    origin = flat(0, corner[0], corner[1], corner[2], results) if BACKWARD else flat(0, front, top, left, sources)
    least: tl.constexpr = 0.0 if BACKWARD or indices is None else -float("inf")
    values, places = (), ()
    for at in tl.static_range(tl.constexpr(TILE[0] * TILE[1] * TILE[2])):
        _, d, h, w = coordinates(at, TILE[0], TILE[1], TILE[2])
        if not BACKWARD:  # the first element of its window
            d, h = tl.maximum(d * STRIDE[0] - PAD[0], -front), tl.maximum(h * STRIDE[1] - PAD[1], -top)
            w = tl.maximum(w * STRIDE[2] - PAD[2], -left)
        values += (tl.full((THREADS, LANES), least, real_of(source.dtype)),)
        places += (flat(0, d, h, w, results if BACKWARD else sources) + tl.zeros((THREADS, LANES), thread.dtype),)

    first: tl.constexpr = _first(MEETS_W)
    end: tl.constexpr = _end(MEETS_W)
    high: tl.constexpr = _end(MEETS_H) - _first(MEETS_H)
    for line in tl.range(0, (_end(MEETS_D) - _first(MEETS_D)) * high, loop_unroll_factor=UNROLL):
        down, lower = _first(MEETS_D) + line // high, _first(MEETS_H) + line % high
        inside = real & _is_within(front + down, sources[0]) & _is_within(top + lower, sources[1])
        start = flat(outer, front + down, top + lower, left, sources) * CHANNELS + channel
        read = _row(source + start, inside, left, sources[2], least, first, end, LOAD_RUN, LANES, CHANNELS)
        row = [each.to(real_of(source.dtype)) for each in read]
        if BACKWARD and indices is not None:
            read = _row(indices + start, inside, left, sources[2], 0, first, end, _narrowed(LOAD_RUN), LANES, CHANNELS)
            chosen = [each.to(thread.dtype) - origin for each in read]
        else:
            leaders = ()  # of the row's part in each window
            for across in tl.static_range(len(MEETS_W) // 2):
                best, best_at = tl.full((THREADS, LANES), least, real_of(source.dtype)), 0
                for column in tl.static_range(_first(MEETS_W, across), _end(MEETS_W, across)):
                    value = row[column - first]
                    if BACKWARD:
                        output = (front + down, top + lower, left + column)
                        value = _averaged(value, output, results, WINDOW, STRIDE, PAD, LIMITS)
                    if column == _first(MEETS_W, across):
                        best, best_at = value, column
                    else:
                        best, best_at = _merged(best, best_at, value, column, indices is not None)
                leaders += ((best, flat(0, down, lower, best_at, sources)),)
        later_values, later_places = (), ()
        for at in tl.static_range(len(values)):
            held, place = values[at], places[at]
            if _meets(MEETS_D, at // TILE[2] // TILE[1], down) & _meets(MEETS_H, at // TILE[2] % TILE[1], lower):
                if BACKWARD and indices is not None:
                    for column in tl.static_range(_first(MEETS_W, at % TILE[2]), _end(MEETS_W, at % TILE[2])):
                        held = tl.where(chosen[column - first] == place, held + row[column - first], held)
                else:
                    leader = leaders[at % TILE[2]]
                    held, place = _merged(held, place, leader[0], leader[1], indices is not None)
            later_values += (held,)
            later_places += (place,)
        values, places = later_values, later_places

    if indices is None and not BACKWARD:
        sums, values = values, ()
        for at in tl.static_range(len(sums)):
            _, d, h, w = coordinates(at, TILE[0], TILE[1], TILE[2])
            output = (corner[0] + d, corner[1] + h, corner[2] + w)
            values += (_averaged(sums[at], output, sources, WINDOW, STRIDE, PAD, LIMITS),)
    start = flat(outer, corner[0], corner[1], corner[2], results) * CHANNELS + channel
    _store(result + start, values, real, corner, results, TILE, STORE_RUN, LANES, CHANNELS)
    if indices is not None and not BACKWARD:
        # A mask, since behind a branch the compiler would choose the places late, and spill all the comparisons.
        found, wanted = [origin + each for each in places], thread < tl.where(indices.to(tl.int64) != 0, threads, 0)
        _store(indices + start, found, wanted, corner, results, TILE, _narrowed(STORE_RUN), LANES, CHANNELS)
