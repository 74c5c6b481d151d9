"""What the Triton kernels share.

Kernels that gather work on tiles of [positions, channels]: where no axis is known to be contiguous, Triton spreads its
threads along the first.
Channels first, a tile's channels run over all planes, and its positions over one. Channels last, its positions run
over the pixels of all samples. Either way, what is worked out for a position serves all the tile's channels.
"""

# Triton has no lists, so tuples grow, and it takes an annotation on a variable to mean a constant.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl


@triton.jit
def program(WIDE: tl.constexpr) -> tl.tensor:
    number = tl.program_id(0)
    if WIDE:
        number = number.to(tl.int64)
    return number


@triton.constexpr_function
def real_of(pointer: tl.pointer_type) -> tl.dtype:
    """The type that arithmetic on its elements is done in."""
    return tl.float64 if pointer.element_ty == tl.float64 else tl.float32


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor, other: tl.constexpr = 0.0) -> tl.tensor:
    return tl.load(pointers, mask, other).to(real_of(pointers.dtype))


@triton.jit
def load_as(pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The same, also for FP8. That comes as bytes and goes by way of f16, since older GPUs have no such type."""
    if pointers.dtype.element_ty != tl.uint8:
        values = load(pointers, mask)
    else:
        codes = tl.load(pointers, mask, 0).to(tl.int8, bitcast=True).to(tl.int16)
        if DTYPE == "e5m2":
            values = (codes << 8).to(tl.float16, bitcast=True).to(tl.float32)
        else:
            values = 256 * (codes << 7 & ~0x4000).to(tl.float16, bitcast=True).to(tl.float32)
            values = tl.where(codes & 127 == 127, float("nan"), values)
    return values


@triton.jit
def load_or(vector: tl.tensor, index: tl.tensor, mask: tl.tensor, default: tl.constexpr) -> tl.tensor:
    """From a vector that the problem may not have."""
    return tl.full(index.shape, default, tl.float32) if vector is None else load(vector + index, mask)


@triton.jit
def tile(
    channels: int, positions: int, TILE_C: tl.constexpr, TILE_P: tl.constexpr, LAST: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's channels and positions. Programs follow each other as their tiles do in memory."""
    number = program(WIDE)
    if LAST:
        across = tl.cdiv(channels, TILE_C)
        channel, position = number % across, number // across
    else:
        across = tl.cdiv(positions, TILE_P)
        channel, position = number // across, number % across
    return (channel * TILE_C + tl.arange(0, TILE_C))[None, :], (position * TILE_P + tl.arange(0, TILE_P))[:, None]


@triton.jit
def offsets(channel: tl.tensor, position: tl.tensor, channels: int, positions: int, LAST: tl.constexpr) -> tl.tensor:
    return position * channels + channel if LAST else channel * positions + position


@triton.jit
def store(
    result: tl.tensor, values: tl.tensor, channel: tl.tensor, position: tl.tensor, channels: int, positions: int,
    LAST: tl.constexpr,
) -> None:  # fmt: skip
    inside = (channel < channels) & (position < positions)
    tl.store(result + offsets(channel, position, channels, positions, LAST), values, inside)


@triton.jit
def sources(
    source: tl.tensor, channel: tl.tensor, channels: int, positions: int, LAST: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """For gathering: each channel's first element, the step between its positions, and which channels may be read.
    Planes past the last repeat that one, so that a load takes one instruction for its address and none for a mask."""
    if LAST:
        first, step, real = source + channel, channels, channel < channels
    else:
        first, step, real = source + tl.minimum(channel, channels - 1) * positions, 1, tl.full((1, 1), True, tl.int1)
    return first, step, real


@triton.jit
def coordinates(position: tl.tensor, depth: int, height: int, width: int) -> tuple[tl.tensor, ...]:
    """The sample, and the index along each of those axes."""
    row = position // width
    slab = row // height
    return slab // depth, slab % depth, row % height, position % width


@triton.jit
def counters(position: tl.tensor, extents: tl.tuple) -> tl.tuple:
    """Of a row-major position. All loops but the first have an extent, which may come with a multiplier and a shift."""
    found, position = (), unsigned(position)
    for loop in tl.static_range(len(extents) - 1, -1, -1):
        if len(extents[loop]) > 1:
            rest = (tl.umulhi(position, extents[loop][1].to(tl.uint32)) + position) >> extents[loop][2]
        else:
            rest = position // tl.cast(extents[loop][0], position.dtype)
        found, position = (_signed(position - rest * extents[loop][0]),) + found, rest  # noqa: RUF005
    return (_signed(position),) + found  # noqa: RUF005


@triton.jit
def unsigned(number: tl.tensor) -> tl.tensor:
    """So one comparison tells whether an index is within a size."""
    return number.to(tl.uint64 if number.dtype.primitive_bitwidth == 64 else tl.uint32)


@triton.jit
def _signed(number: tl.tensor) -> tl.tensor:
    return number.to(tl.int64 if number.dtype.primitive_bitwidth == 64 else tl.int32)


@triton.jit
def flat(sample: tl.tensor, d: tl.tensor, h: tl.tensor, w: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    """The position of those coordinates."""
    return ((sample * sizes[0] + d) * sizes[1] + h) * sizes[2] + w


@triton.jit
def columns_of(values: tl.tensor) -> tl.tuple:
    parts = (values,)
    for level in tl.static_range(16):
        if values.shape[1] >> level > 1:
            even, odd = (), ()
            for at in tl.static_range(len(parts)):
                pair = tl.split(tl.reshape(parts[at], (values.shape[0], values.shape[1] >> level + 1, 2)))
                even += (pair[0],)
                odd += (pair[1],)
            parts = even + odd
    return [tl.reshape(part, (values.shape[0],)) for part in parts]


@triton.jit
def joined(columns: tl.tuple, COUNT: tl.constexpr) -> tl.tensor:
    """COUNT is a power of two, and may be more than there are."""
    for level in tl.static_range(1, 16):
        if COUNT >> level > 0:
            pairs = ()
            for at in tl.static_range(COUNT >> level):
                pairs += (tl.join(columns[at], columns[(at + (COUNT >> level)) % len(columns)]),)
            columns = pairs
    return tl.reshape(columns[0], (columns[0].shape[0], COUNT))


@triton.jit
def picked(which: tl.tensor, AT: tl.constexpr) -> tl.tensor:
    at = tl.full(which.shape, AT[0], tl.int32)
    for each in tl.static_range(1, len(AT)):
        at = tl.where(which == each, AT[each], at)
    return at[None, :]
