"""A convolution as a product of [pixels, taps x channels] by [taps x channels, filters], with its epilogue."""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import load_or, program


@triton.jit
def activated(value: tl.tensor, slope: float, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        value = tl.maximum(value, 0.0, tl.PropagateNan.ALL)
    elif ACTIVATION == "leaky_relu":
        value = tl.where(value < 0, value * slope, value)
    elif ACTIVATION == "sigmoid":
        value = tl.sigmoid(value)
    elif ACTIVATION == "swish":
        value *= tl.sigmoid(value)
    return value


@triton.jit
def fused_conv(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, bias: tl.tensor, residual: tl.tensor, slope: float,
    pixels: int, channels: int, filters: int, height: int, width: int, out_height: int, out_width: int,
    stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    TAPS: tl.constexpr, DILATION: tl.constexpr, PADDED: tl.constexpr, ACTIVATION: tl.constexpr, AFTER: tl.constexpr,
    TILE_P: tl.constexpr, TILE_F: tl.constexpr, TILE_C: tl.constexpr, STAGES: tl.constexpr, WIDE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(filters, TILE_F)
    pixel = program(WIDE) // across * TILE_P + tl.arange(0, TILE_P)
    filter_ = program(WIDE) % across * TILE_F + tl.arange(0, TILE_F)
    to, is_real = pixel[:, None] * filters + filter_, (pixel < pixels)[:, None] & (filter_ < filters)
    if residual is not None and EARLY:
        skipped = tl.load(residual + to, is_real)  # it arrives while the product is computed

    # A tile that hangs over repeats the last pixel or filter, so only padding needs a mask.
    read = tl.minimum(pixel, pixels - 1)
    row = read // out_width
    top, left = row % out_height * stride_h - pad_h, read % out_width * stride_w - pad_w
    corner = (row // out_height * height + top) * width + left
    depth, channel = TAPS[0] * TAPS[1] * channels, tl.arange(0, TILE_C)
    patches = x + corner[:, None] * channels + channel
    weights = w + tl.minimum(filter_, filters - 1)[None, :] * depth + channel[:, None]
    total = tl.zeros((TILE_P, TILE_F), tl.float32)
    for start in tl.range(0, depth, TILE_C, num_stages=STAGES):
        tap = start // channels if TAPS[0] * TAPS[1] > 1 else 0
        down, right = tap // TAPS[1] * DILATION[0], tap % TAPS[1] * DILATION[1]
        at = patches + ((down * width + right - tap) * channels + start)
        if PADDED:
            inside = (top + down >= 0) & (top + down < height) & (left + right >= 0) & (left + right < width)
            values = tl.load(at, inside[:, None], 0.0)
        else:
            values = tl.load(at)
        total = tl.dot(values, tl.load(weights + start), total)

    if residual is not None and not EARLY:
        skipped = tl.load(residual + to, is_real)
    total += load_or(bias, filter_, filter_ < filters, 0.0)[None, :]
    if residual is not None and not AFTER:
        total += skipped
    total = activated(total, slope, ACTIVATION)
    if AFTER:
        total += skipped
    tl.store(y + to, total.to(y.dtype.element_ty), is_real)
