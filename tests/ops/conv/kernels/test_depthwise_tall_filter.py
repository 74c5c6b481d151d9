"""The depthwise filter gradient that keeps one row of the filter in each thread."""

import random

import pytest
from msgspec.structs import replace

from pretune.schema.conv import Conv
from pretune.schema.problem import describe_problem
from tests.support.kernels import OwnKernel, redrawn

KERNEL = OwnKernel("depthwise_tall_filter")


def gradient(dtype, batch, channels, size, taps, **fields):
    shapes = {"input": (batch, channels, *size), "weight": (channels, 1, *taps), "groups": channels}
    return Conv(dtype=dtype, direction="backward_filter", layout="channels_last", **shapes, **fields)


CONVNEXT = gradient("bf16", 24, 96, (28, 28), (7, 7), padding=3)


@redrawn
def random_gradient(rng, seed):
    problem = gradient(
        rng.choice(("f16", "bf16", "f32")),
        rng.choice((1, 3, 40)),
        rng.choice((3, 16, 70, 136)),
        rng.choices((5, 14, 16, 33), k=2),
        (rng.choice((4, 5, 7, 13, 31)), rng.choice((1, 5, 7, 13))),
        stride=rng.choices((1, 1, 2, 3), k=2),
        dilation=rng.choices((1, 1, 1, 2), k=2),
        padding=rng.choices((0, 3, 15, (3, 0), (0, 1)), k=2),
        alignment=rng.choice((16, 16, 8, 4, 2)),
    )
    return problem.flops < 1e8 and problem


@pytest.mark.gpu
def test_the_likeliest_tiles():
    KERNEL.check(CONVNEXT, *KERNEL.configs(CONVNEXT)[:3])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_any_tile_of_any_problem(seed):
    problem = random_gradient(seed)
    chosen = random.Random(seed).choice(KERNEL.configs(problem))
    KERNEL.check(problem, chosen)


@pytest.mark.parametrize("capability", [(7, 5), (12, 0)])
def test_it_compiles(capability):
    for problem in (CONVNEXT, replace(CONVNEXT, dtype="f32", alignment=4)):
        assert KERNEL.compiles(problem, capability)


@pytest.mark.parametrize(
    "problem",
    [
        replace(CONVNEXT, layout="channels_first"),
        replace(CONVNEXT, direction="forward"),
        replace(CONVNEXT, weight=(96, 1, 3, 3)),
        replace(CONVNEXT, accumulate=True),
        gradient("bf16", 2, 8, (40, 40), (33, 33)),
        gradient("bf16", 2, 8, (40,), (7,)),
    ],
    ids=describe_problem,
)
def test_what_it_declines(problem):
    assert not KERNEL.configs(problem)
