"""Convolutions from their definition, with no tensor cores.

A lane holds a tile of results and the window of the source under it in registers, so one load serves many products.
Each is a tuple of tensors with one element for each lane. They are loaded and stored as the columns of one tensor,
since Triton's time to compile grows with the cube of the number of loads.

A lane's channels are a block of FILTERS neighbouring ones of the result. For each place of the tile and each tap, TERMS
names an element of the window, or has -1. LAYERS of a filter along the depth are taken in turn, and TAPS at once.
"""

# Triton has no lists, so tuples grow, and it takes an annotation on a variable to mean a constant.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from pretune.backends.triton.tiles import columns_of, coordinates, joined, load, picked, program


@triton.jit
def _along(corner: tl.tensor, size: int, which: tl.tensor, AT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Along one axis: each column's index, held within the size, and all ones if it was inside, or else 0."""
    index = corner[:, None] + picked(which, AT)
    outside = (index | size - 1 - index) >> index.dtype.primitive_bitwidth - 1
    return tl.minimum(tl.maximum(index, 0), size - 1), ~outside.to(tl.int32)


@triton.jit
def _box(
    tensor: tl.tensor, sample: tl.tensor, channel: tl.tensor, corner: tl.tuple, sizes: tl.tuple,
    AT_D: tl.constexpr, AT_H: tl.constexpr, AT_W: tl.constexpr, COUNT: tl.constexpr,
    CHANNELS: tl.constexpr, LAST: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """For the elements at those distances from the corner: pointers, which are held within the tensor; all ones
    where an element's row, and where its column, is inside; and which of the COUNT columns are used."""
    depth, height, width = sizes
    again, d, h, w = coordinates(tl.arange(0, COUNT), len(AT_D), len(AT_H), len(AT_W))
    d, inside_d = _along(corner[0], depth, d, AT_D)
    h, inside_h = _along(corner[1], height, h, AT_H)
    w, inside_w = _along(corner[2], width, w, AT_W)
    pitch: tl.constexpr = CHANNELS if LAST else 1
    volume = depth * height * width
    first = sample * volume * CHANNELS + (channel if LAST else channel * volume)
    pointers = tensor + (first[:, None] + w * pitch) + (d * (height * width * pitch) + h * (width * pitch))
    return pointers, inside_d & inside_h, inside_w, again[None, :] == 0


@triton.jit
def _window(box: tl.tuple, BARRIER: tl.constexpr) -> tl.tuple:
    """A box's values, with zeros outside. Clearing their bits takes fewer instructions than a mask for each load."""
    values = tl.load(box[0], box[3])
    if BARRIER:  # or the assembler may put loads off to save registers, and wait for memory dozens of times
        tl.debug_barrier()
    bits = values.to(tl.float32).to(tl.int32, bitcast=True)
    return columns_of((bits & box[2] & box[1]).to(tl.float32, bitcast=True))


@triton.jit
def direct(
    source: tl.tensor, w: tl.tensor, bias: tl.tensor, result: tl.tensor, batch: int,
    depth: int, height: int, width: int, source_depth: int, source_height: int, source_width: int,
    GROUPS: tl.constexpr, READ: tl.constexpr, MADE: tl.constexpr, FILTERS: tl.constexpr, W_STRIDES: tl.constexpr,
    TILE_D: tl.constexpr, TILE_H: tl.constexpr, TILE_W: tl.constexpr, TILE: tl.constexpr, STEPS: tl.constexpr,
    WINDOW_D: tl.constexpr, WINDOW_H: tl.constexpr, WINDOW_W: tl.constexpr, WINDOW: tl.constexpr,
    TAPS: tl.constexpr, WEIGHTS: tl.constexpr, TERMS: tl.constexpr,
    LAYERS: tl.constexpr, SHIFT: tl.constexpr, GAP: tl.constexpr, DIVISOR: tl.constexpr,
    LANES: tl.constexpr, BARRIER: tl.constexpr, LAST: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Forward, or the data gradient. A group has READ channels of the source and MADE of the result."""
    blocks: tl.constexpr = GROUPS * MADE // FILTERS
    places: tl.constexpr = len(TILE_D) * len(TILE_H) * len(TILE_W)
    lane = program(WIDE) * LANES + tl.arange(0, LANES)
    sample, d, h, across = coordinates(
        lane // blocks if LAST else lane,
        tl.cdiv(depth, len(TILE_D)), tl.cdiv(height, len(TILE_H)), tl.cdiv(width, len(TILE_W)),
    )  # fmt: skip
    channel, sample = (lane if LAST else sample) % blocks * FILTERS, sample if LAST else sample // blocks
    group, real, sample = channel // MADE, sample < batch, tl.minimum(sample, batch - 1)
    weight = tl.arange(0, WEIGHTS)[None, :]
    filters = (group * W_STRIDES[0] + channel % MADE * W_STRIDES[1])[:, None]
    apart = weight // TAPS * W_STRIDES[1] + weight % TAPS * W_STRIDES[3]
    filters = w + filters + tl.max_contiguous(apart, (1, 1))  # or Triton would spread its threads along the columns
    totals = ()
    for each in tl.static_range(FILTERS):
        start = tl.zeros((LANES,), tl.float32) if bias is None else tl.load(bias + channel + each).to(tl.float32)
        for _ in tl.static_range(places):
            totals += (start,)
    for turn in range(READ * LAYERS):
        read, layer = turn // LAYERS if READ > 1 else 0, turn % LAYERS
        deep = d * STEPS[0] + SHIFT + layer * GAP
        corner = tl.where(deep % DIVISOR == 0, deep // DIVISOR, -1), h * STEPS[1], across * STEPS[2]
        window = _window(_box(
            source, sample, group * READ + read, corner, (source_depth, source_height, source_width),
            WINDOW_D, WINDOW_H, WINDOW_W, WINDOW, GROUPS * READ, LAST,
        ), BARRIER)  # fmt: skip
        loaded = tl.load(filters + (read * W_STRIDES[2] + layer * TAPS * W_STRIDES[3]), weight < FILTERS * TAPS)
        weights, sums = columns_of(loaded.to(tl.float32)), ()
        for at in tl.static_range(FILTERS * places):
            total = totals[at]
            for tap in tl.static_range(TAPS):
                if TERMS[at % places * TAPS + tap] >= 0:
                    total += window[TERMS[at % places * TAPS + tap]] * weights[at // places * TAPS + tap]
            sums += (total,)
        totals = sums
    for each in tl.static_range(FILTERS):
        pointers, row, column, used = _box(
            result, sample, channel + each, (d * len(TILE_D), h * len(TILE_H), across * len(TILE_W)),
            (depth, height, width), TILE_D, TILE_H, TILE_W, TILE, GROUPS * MADE, LAST,
        )  # fmt: skip
        values = joined(totals[each * places : (each + 1) * places], TILE)
        tl.store(pointers, values, used & real[:, None] & (row & column != 0))


@triton.jit
def direct_filter(
    x: tl.tensor, y: tl.tensor, partial: tl.tensor, parts: int, batch: int,
    depth: int, height: int, width: int, source_depth: int, source_height: int, source_width: int,
    GROUPS: tl.constexpr, READ: tl.constexpr, MADE: tl.constexpr, FILTERS: tl.constexpr, W_STRIDES: tl.constexpr,
    TILE_D: tl.constexpr, TILE_H: tl.constexpr, TILE_W: tl.constexpr, TILE: tl.constexpr, STEPS: tl.constexpr,
    WINDOW_D: tl.constexpr, WINDOW_H: tl.constexpr, WINDOW_W: tl.constexpr, WINDOW: tl.constexpr,
    TAPS: tl.constexpr, WEIGHTS: tl.constexpr, TERMS: tl.constexpr,
    LAYERS: tl.constexpr, SHIFT: tl.constexpr, GAP: tl.constexpr,
    BLOCKS: tl.constexpr, LANES: tl.constexpr, BARRIER: tl.constexpr, LAST: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one layer and one channel of x for BLOCKS blocks, and sums over its part of y's tiles."""
    blocks: tl.constexpr = GROUPS * MADE // FILTERS
    places: tl.constexpr = len(TILE_D) * len(TILE_H) * len(TILE_W)
    part, piece, read, layer = coordinates(program(WIDE), (blocks + BLOCKS - 1) // BLOCKS, READ, LAYERS)
    lane, read = tl.arange(0, LANES), read if READ > 1 else 0
    first = tl.minimum(piece * BLOCKS, blocks - BLOCKS)  # the last piece may repeat some of the one before
    channel = (first + lane % BLOCKS) * FILTERS
    deep, high, wide = tl.cdiv(depth, len(TILE_D)), tl.cdiv(height, len(TILE_H)), tl.cdiv(width, len(TILE_W))
    totals = ()
    for _ in tl.static_range(FILTERS * TAPS):
        totals += (tl.zeros((LANES,), tl.float32),)
    for start in range(part * (LANES // BLOCKS), batch * deep * high * wide, parts * (LANES // BLOCKS)):
        sample, d, h, across = coordinates(start + lane // BLOCKS, deep, high, wide)
        d, sample = tl.where(sample < batch, d, deep), tl.minimum(sample, batch - 1)
        corner, counts, sums = (d * len(TILE_D), h * len(TILE_H), across * len(TILE_W)), (), ()
        window = _window(_box(
            x, sample, channel // MADE * READ + read,
            (d * STEPS[0] + SHIFT + layer * GAP, h * STEPS[1], across * STEPS[2]),
            (source_depth, source_height, source_width), WINDOW_D, WINDOW_H, WINDOW_W, WINDOW, GROUPS * READ, LAST,
        ), BARRIER)  # fmt: skip
        for place in tl.static_range(places):
            at = coordinates(place, len(TILE_D), len(TILE_H), len(TILE_W))
            counts += ((corner[0] + at[1] < depth) & (corner[1] + at[2] < height) & (corner[2] + at[3] < width),)
        for each in tl.static_range(FILTERS):
            tile = _box(
                y, sample, channel + each, corner, (depth, height, width), TILE_D, TILE_H, TILE_W, TILE,
                GROUPS * MADE, LAST,
            )  # fmt: skip
            slopes = columns_of(tl.load(tile[0], tile[3]).to(tl.float32))
            for tap in tl.static_range(TAPS):
                total = totals[each * TAPS + tap]
                for place in tl.static_range(places):  # past y's edge, 0 would not do: the window may hold an infinity
                    total = tl.where(counts[place], total + window[TERMS[place * TAPS + tap]] * slopes[place], total)
                sums += (total,)
        totals = sums
    total = tl.sum(tl.reshape(joined(totals, WEIGHTS), (LANES // BLOCKS, BLOCKS, WEIGHTS)), 0)
    block, weight = first + tl.arange(0, BLOCKS)[:, None], tl.arange(0, WEIGHTS)[None, :]
    offset = part * GROUPS * W_STRIDES[0] + (block * FILTERS + weight // TAPS) * W_STRIDES[1]
    offset += read * W_STRIDES[2] + (layer * TAPS + weight % TAPS) * W_STRIDES[3]
    tl.store(partial + offset, total, (block >= piece * BLOCKS) & (weight < FILTERS * TAPS))


@triton.jit
def direct_transpose(
    w: tl.tensor, transposed: tl.tensor, ROWS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr
) -> None:
    element = tl.program_id(0) * LANES + tl.arange(0, LANES)
    values = load(w + element % ROWS * (SIZE // ROWS) + element // ROWS, element < SIZE)
    tl.store(transposed + element, values, element < SIZE)
