"""Small problems of every kind: a chosen list, and seeded random ones."""

import random

from msgspec.structs import replace

from pretune.schema.conv import ACTIVATIONS, DIRECTIONS, Conv
from pretune.schema.dtypes import FLOATS, FP8
from pretune.schema.errors import ProblemError
from pretune.schema.gemm import EPILOGUES, Gemm
from pretune.schema.pool import Pool
from pretune.schema.tensor import LAYOUTS

PLAIN = Conv(dtype="f16", input=(3, 16, 12, 14), weight=(24, 16, 3, 3), padding=1, layout="channels_last")
DEPTHWISE = replace(PLAIN, weight=(16, 1, 3, 3), groups=16)
STEM = Conv(dtype="bf16", input=(2, 3, 30, 32), weight=(16, 3, 7, 7), stride=2, padding=3)
LARGE = Conv(dtype="bf16", input=(2, 64, 128, 128, 128), weight=(32, 64, 3, 3, 3), padding=1)  # to plan, and not to run
MATRICES = Gemm(dtype="bf16", m=48, n=80, k=112)

_SHAPES = [
    PLAIN,
    STEM,
    DEPTHWISE,
    Conv(dtype="f32", input=(2, 8, 31), weight=(12, 8, 5), stride=2, padding=2),
    Conv(
        dtype="bf16", input=(2, 8, 5, 8, 9), weight=(8, 8, 3, 3, 3), stride=(1, 2, 2), padding=1, layout="channels_last"
    ),
    replace(PLAIN, dtype="tf32", layout="channels_first", dilation=(2, 3)),
    replace(PLAIN, dtype="f64", weight=(24, 4, 3, 2), groups=4),
    replace(PLAIN, dtype="f32", padding=((0, 1), (3, 1)), stride=(2, 1)),
    replace(PLAIN, accumulate=True),
    replace(PLAIN, alignment=2),
    replace(PLAIN, sm_count=32),
]
CONVS = [replace(shape, direction=direction) for shape in _SHAPES for direction in DIRECTIONS]
# cuDNN 9.19's first heuristic takes this one, and gets it wrong.
CONVS += [
    Conv(
        dtype="bf16",
        direction="backward_filter",
        input=(1, 24, 12, 4, 2),
        weight=(8, 3, 2, 2, 2),
        stride=(3, 3, 1),
        padding=(3, 2, (0, 1)),
        groups=8,
        layout="channels_last",
    )
]
FUSED = [
    *(replace(PLAIN, bias=True, activation=activation) for activation in ACTIVATIONS),
    replace(PLAIN, bias=True, activation="relu", residual="before_activation"),
    replace(PLAIN, bias=True, activation="swish", residual="after_activation", layout="channels_first", dtype="f32"),
    replace(PLAIN, bias=True, activation="leaky_relu", negative_slope=0.2, weight=(24, 4, 3, 3), groups=4),
    replace(PLAIN, bias=True, direction="backward_data", stride=2),
    replace(DEPTHWISE, bias=True, activation="swish", residual="after_activation"),
    replace(DEPTHWISE, bias=True, activation="relu", stride=2, layout="channels_first", dtype="bf16"),
    replace(STEM, bias=True, activation="relu", alignment=4),
]
GEMMS = [
    *(replace(MATRICES, trans_a=a, trans_b=b) for a in (False, True) for b in (False, True)),
    *(replace(MATRICES, dtype=dtype, trans_b=True) for dtype in ("f16", "f32", "tf32", "f64")),
    *(replace(MATRICES, epilogue=epilogue, dtype="f16") for epilogue in list(EPILOGUES)[1:]),
    replace(MATRICES, lda=120, ldb=96, ldd=88),
    replace(MATRICES, batch=3, stride_a=0, stride_b=9000, ldd=240, stride_d=80),
    replace(MATRICES, batch=2, epilogue="gelu_aux_bias", accumulate=True),
    replace(MATRICES, batch=2, epilogue="dgelu_bgrad"),
    replace(MATRICES, accumulate=True, out_dtype="f32"),
    replace(MATRICES, alignment=2, epilogue="bias"),
    replace(MATRICES, sm_count=32),
    replace(MATRICES, m=33, n=301, k=64, trans_b=True, epilogue="bias"),
    replace(MATRICES, m=7, n=35, k=19, epilogue="relu_aux_bias"),
    replace(MATRICES, m=1, dtype="f32"),
    replace(MATRICES, dtype="f32", epilogue="bias", bf16_products=True),
    replace(MATRICES, dtype="f64", epilogue="dgelu_bgrad"),
    replace(MATRICES, dtype="e4m3", trans_b=True, epilogue="bias"),
    replace(MATRICES, dtype="e5m2", b_dtype="e4m3", trans_b=True, out_dtype="f32"),
    replace(MATRICES, dtype="e5m2"),
    replace(MATRICES, dtype="e4m3", trans_b=True, epilogue="bias", row_scales=True),
    replace(MATRICES, dtype="e4m3", trans_b=True, n=301, row_scales=True, fast_accum=True),
    replace(MATRICES, dtype="e4m3", batch=2, stride_b=0, row_scales=True),
    replace(MATRICES, dtype="e4m3", n=35, k=50, trans_a=True, out_dtype="f16", accumulate=True),
]
MAXIMUM = Pool(dtype="bf16", mode="max", input=(2, 16, 12, 16), window=3, stride=2, padding=1, layout="channels_last")
AVERAGE = replace(MAXIMUM, mode="average", stride=1, count_padding=True)
_WINDOWS = [
    MAXIMUM,
    AVERAGE,
    replace(MAXIMUM, dtype="f16", layout="channels_first"),
    replace(AVERAGE, dtype="f32", layout="channels_first", stride=2, ceil=True, count_padding=False),
    Pool(dtype="f64", mode="max", input=(2, 3, 5, 8, 9), window=2, ceil=True),
    Pool(dtype="f64", mode="average", input=(2, 4, 5, 8, 9), window=(2, 3, 3), padding=1, layout="channels_last"),
    Pool(dtype="f32", mode="average", input=(3, 5, 31), window=4, stride=3, padding=((2, 1),), alignment=4),
    Pool(dtype="f16", mode="max", input=(2, 3, 90, 100), window=(90, 99), stride=1),  # too large to unroll
]
POOLS = [replace(window, direction=direction) for window in _WINDOWS for direction in ("forward", "backward")]

EVERY_KIND = CONVS + FUSED + GEMMS + POOLS


def random_problem(seed):
    rng = random.Random(seed)
    while True:
        try:
            return _random_conv(rng) if seed % 2 else _random_gemm(rng)
        except ProblemError:
            continue


def random_pool(seed):
    rng = random.Random(seed)
    while True:
        rank = rng.choice((1, 2, 2, 2, 3))
        window = [rng.choice((1, 2, 2, 3, 3, 4, 5)) for _ in range(rank)]
        try:
            return Pool(
                dtype=rng.choice(FLOATS),
                mode=rng.choice(("max", "average")),
                direction=rng.choice(("forward", "backward")),
                input=(
                    rng.randint(1, 3),
                    rng.choice((1, 3, 4, 8, 16)),
                    *(rng.choice((1, 2, 5, 8, 13, 16)) for _ in window),
                ),
                window=window,
                stride=[rng.choice((1, 2, 2, 3, taps)) for taps in window],
                padding=[rng.choice((0, taps // 2, taps // 2, (0, taps // 2), min(1, taps // 2))) for taps in window],
                ceil=rng.random() < 0.4,
                count_padding=rng.random() < 0.5,
                layout=rng.choice(LAYOUTS),
                alignment=rng.choice((16, 16, 16, 8, 2)),
            )
        except ProblemError:
            continue


def _shared(rng):
    return {"accumulate": rng.random() < 0.15, "alignment": rng.choice((16, 16, 16, 16, 8, 2, 1))}


def _random_conv(rng):
    rank, groups = rng.choice((1, 2, 2, 2, 3)), rng.choice((1, 1, 1, 1, 2, 8))
    channels, filters = (rng.choice((1, 2, 3, 5, 8, 16, 24) if groups == 1 else (1, 1, 1, 3)) for _ in range(2))
    taps = [rng.choice((1, 2, 3, 4, 5)) for _ in range(rank)] if rng.random() < 0.85 else [1] * rank
    patchy, fused = rng.random() < 0.25, rng.random() < 0.3
    return Conv(
        dtype=rng.choice(FLOATS),
        direction=rng.choice(DIRECTIONS),
        input=(rng.randint(1, 5), channels * groups, *(rng.randint(1, 36 // rank) for _ in range(rank))),
        weight=(filters * groups, channels, *taps),
        stride=[count + rng.choice((0, 0, 1)) if patchy else rng.choice((1, 1, 2, 3)) for count in taps],
        dilation=[rng.choice((1,) * 7 + (2,)) for _ in taps],
        padding=[0 if patchy else rng.choice((0, 1, 2, 3, (0, 1), (2, 0))) for _ in taps],
        groups=groups,
        layout=rng.choice(LAYOUTS),
        bias=fused and rng.random() < 0.8,
        activation=rng.choice(ACTIVATIONS) if fused else "identity",
        residual=rng.choice((None, None, "before_activation", "after_activation")) if fused else None,
        **_shared(rng),
    )


def _random_gemm(rng):
    dtype = rng.choice(FLOATS + FP8)
    m, n, k = (rng.choice((1, 2, 7, 16, 24, 35, 48, 64, 259)) for _ in range(3))
    trans_a, trans_b = rng.random() < 0.4, rng.random() < 0.5
    lengths = {"lda": m if trans_a else k, "ldb": k if trans_b else n, "ldd": n}
    return Gemm(
        dtype=dtype,
        m=m,
        n=n,
        k=k,
        trans_a=trans_a,
        trans_b=trans_b,
        batch=rng.choice((1, 1, 1, 3)),
        stride_b=rng.choice((None, None, 0)),
        b_dtype=rng.choice(FP8) if dtype in FP8 else None,
        out_dtype=rng.choice((None, None, None, "f32", "f16")),
        epilogue=rng.choice(list(EPILOGUES)) if rng.random() < 0.5 else "none",
        **{name: length + rng.choice((0, 0, 0, 3, 16)) for name, length in lengths.items()},
        **_shared(rng),
    )
