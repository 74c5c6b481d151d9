"""The channels-first depthwise kernels."""

import random

import pytest
from msgspec.structs import replace

from pretune.schema.conv import ACTIVATIONS, DIRECTIONS, Conv
from pretune.schema.problem import describe_problem
from tests.support.kernels import OwnKernel, redrawn

KERNEL = OwnKernel("depthwise_rows", "depthwise_rows_filter")


def planes(dtype, size, taps, batch=2, channels=3, **fields):
    return Conv(dtype=dtype, input=(batch, channels, *size), weight=(channels, 1, *taps), groups=channels, **fields)


SHAPES = [
    planes("bf16", (1027,), (4,)),
    planes("f16", (300,), (4,), padding=((3, 0),), alignment=2),
    planes("f32", (701,), (131,), padding=65),
    planes("bf16", (512,), (3,), dilation=100, padding=100),
    planes("bf16", (24, 56), (3, 3), padding=1, batch=9),
    planes("f16", (15, 28), (5, 5), padding=2, stride=2),
    planes("f32", (17, 19), (13, 13), padding=6, stride=(2, 1)),
]
KINDS = [replace(shape, direction=direction) for shape in SHAPES for direction in DIRECTIONS] + [
    replace(SHAPES[1], bias=True, activation="swish", residual="after_activation"),
    replace(SHAPES[5], bias=True, activation="relu", residual="before_activation", direction="backward_data"),
]


@redrawn
def random_planes(rng, seed):
    rank, fused = rng.choice((1, 2)), rng.random() < 0.3
    sizes, taps = ((7, 40, 64, 257, 600), (1, 2, 4, 31, 70)) if rank == 1 else ((1, 7, 14, 16, 33), (1, 2, 3, 5, 9))
    return planes(
        rng.choice(("f16", "bf16", "f32")),
        rng.choices(sizes, k=rank),
        rng.choices(taps, k=rank),
        rng.randint(1, 5),
        rng.choice((1, 2, 5)),
        direction=rng.choice(DIRECTIONS),
        stride=rng.choices((1, 1, 2, 3), k=rank),
        dilation=rng.choices((1, 1, 1, 2, 12), k=rank),
        padding=rng.choices((0, 1, 2, 11, (3, 0), (0, 1)), k=rank),
        alignment=rng.choice((16, 16, 8, 4, 2)),
        bias=fused,
        activation=rng.choice(ACTIVATIONS) if fused else "identity",
        residual=rng.choice((None, "before_activation", "after_activation")) if fused else None,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("problem", KINDS, ids=describe_problem)
def test_the_likeliest_tiles(problem):
    KERNEL.check(problem, *KERNEL.configs(problem)[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_any_tile_of_any_problem(seed):
    problem = random_planes(seed)
    KERNEL.check(problem, random.Random(seed).choice(KERNEL.configs(problem)))


@pytest.mark.parametrize("capability", [(7, 5), (12, 0)])
def test_they_compile(capability):
    for problem in (KINDS[2], KINDS[-2]):
        assert KERNEL.compiles(problem, capability)


@pytest.mark.parametrize(
    "problem",
    [
        replace(SHAPES[4], layout="channels_last"),
        replace(SHAPES[4], weight=(6, 1, 3, 3)),
        replace(SHAPES[4], dtype="f64"),
        replace(SHAPES[4], accumulate=True),
        planes("f32", (5, 5, 5), (3, 3, 3)),
        planes("f32", (9000,), (4097,)),
    ],
    ids=describe_problem,
)
def test_what_they_decline(problem):
    assert not any(KERNEL.configs(replace(problem, direction=direction)) for direction in DIRECTIONS)
