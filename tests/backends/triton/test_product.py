"""The kernel for small convolutions and GEMMs: in Triton's interpreter, and compiled on a GPU."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from pretune.ops.conv.kernels import product as convolutions
from pretune.ops.gemm.kernels import product as gemms
from pretune.schema.conv import RESIDUALS, Conv
from pretune.schema.gemm import Gemm
from tests.support.interpreter import interpreted
from tests.support.kernels import WAYS, check_triton, drawn
from tests.support.programs import need_module

on_both = pytest.mark.parametrize("way", WAYS)


def random_conv(rng):
    axes, channels, fused = rng.choice((1, 2, 2, 2)), rng.choice((16, 40, 136, 21)), rng.random() < 0.4
    return Conv(
        dtype=rng.choice(("f16", "f16", "tf32")),
        input=(rng.randint(1, 3), channels, *rng.choices((1, 4, 7, 10), k=axes)),
        weight=(rng.choice((16, 72, 19)), channels, *rng.choices((1, 1, 2, 3), k=axes)),
        direction=rng.choice(("forward", "backward_data")),
        layout=rng.choice(("channels_last", "channels_first")),
        stride=rng.choices((1, 1, 1, 2), k=axes),
        dilation=rng.choices((1, 1, 2), k=axes),
        padding=rng.choices((0, 0, 0, 1, 4, (2, 0), (0, 1)), k=axes),
        alignment=rng.choice((16, 16, 4)),
        bias=rng.random() < 0.5,
        activation=rng.choice(("relu", "swish")) if fused else "identity",
        residual=rng.choice(RESIDUALS) if fused else None,
    )


def random_gemm(rng):
    m, n, k = (rng.choice(sizes) for sizes in ((1, 24, 67, 144), (16, 35, 80), (32, 99, 520)))
    return Gemm(
        dtype=rng.choice(("f16", "f16", "tf32")),
        m=m,
        n=n,
        k=k,
        trans_a=rng.random() < 0.5,
        trans_b=rng.random() < 0.5,
        ldd=rng.choice((None, None, n + 8)),
        epilogue=rng.choice(("none", "none", "bias", "relu", "gelu_bias")),
        alignment=rng.choice((16, 16, 4)),
    )


@on_both
@pytest.mark.parametrize(
    ("kernel", "draw"), [(convolutions.KERNEL, random_conv), (gemms.KERNEL, random_gemm)], ids=["conv", "gemm"]
)
@pytest.mark.parametrize("seed", range(20))
def test_any_tile_of_any_problem(way, kernel, draw, seed):
    problem, config = drawn(kernel.configs, draw, random.Random(seed))
    if way == "gpu" and problem.dtype == "f16" and seed % 2:  # the interpreter has no product of those
        problem = replace(problem, dtype="bf16")
    check_triton(way, kernel, problem, config)


def test_tf32_factors_are_rounded_and_not_cut_short():
    need_module("triton")
    problem, just_under_one = Gemm(dtype="tf32", m=16, n=16, k=32), np.float32(1 - 2**-13)
    inputs = {each.name: np.full(each.shape, just_under_one) for each in problem.sources}
    source = gemms.KERNEL.source(problem, gemms.configs(problem)[0])
    assert (interpreted(problem, source, inputs)["d"] == 32).all()
