"""The kernels for small filters of stride 1."""

import random

import pytest
from msgspec.structs import replace

from pretune.schema.conv import ACTIVATIONS, DIRECTIONS, Conv
from pretune.schema.problem import describe_problem
from tests.support.kernels import OwnKernel, redrawn

KERNEL = OwnKernel("halo", "halo_filter", needs_hopper=True)
LAYER = Conv(dtype="bf16", input=(2, 64, 19, 59), weight=(64, 64, 3, 3), padding=1, layout="channels_last")
SHAPES = [
    LAYER,
    replace(LAYER, dtype="f16", input=(700, 32, 3, 3), weight=(40, 32, 3, 3)),  # five or six tiles to a block
    replace(LAYER, dtype="f16", input=(1, 80, 9, 70), weight=(144, 40, 2, 3), groups=2, dilation=(3, 2)),
]
KINDS = [replace(shape, direction=direction) for shape in SHAPES for direction in ("forward", "backward_filter")]


@redrawn
def random_problem(rng, seed):
    groups, is_forward = rng.choice((1, 1, 2, 3)), rng.random() < 0.5
    channels, fused = rng.choice((32, 40, 64, 64, 72, 128)), is_forward and rng.random() < 0.6
    problem = Conv(
        dtype=rng.choice(("f16", "bf16")),
        input=(rng.randint(1, 5), groups * channels, *rng.choices((1, 7, 16, 33, 57), k=2)),
        weight=(groups * rng.choice((32, 56, 64, 136)), channels, *rng.choices((1, 2, 3, 3), k=2)),
        groups=groups,
        direction="forward" if is_forward else "backward_filter",
        layout="channels_last",
        dilation=rng.choices((1, 1, 1, 2, 5), k=2),
        padding=rng.choices((0, 1, 2, 11, (3, 0), (0, 1)), k=2),
        bias=fused,
        activation=rng.choice(ACTIVATIONS) if fused else "identity",
        residual=rng.choice((None, "before_activation", "after_activation")) if fused else None,
    )
    return KERNEL.configs(problem) and problem


@pytest.mark.gpu
@pytest.mark.parametrize("problem", KINDS, ids=describe_problem)
def test_the_likeliest_tile(problem):
    KERNEL.check(problem, KERNEL.configs(problem)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_any_tile_of_any_problem(seed):
    problem = random_problem(seed)
    KERNEL.check(problem, random.Random(seed).choice(KERNEL.configs(problem)))


@pytest.mark.parametrize("problem", KINDS[-2:], ids=describe_problem)
def test_they_compile(problem):
    assert KERNEL.compiles(problem)


@pytest.mark.parametrize("problem", KINDS[:2], ids=describe_problem)
def test_every_size_has_the_same_tiles_and_machine_code(problem):
    for other in (replace(problem, input=size) for size in ((1, 64, 1, 1), (256, 64, 224, 224), (3, 64, 1001, 333))):
        assert sorted(map(str, KERNEL.configs(other))) == sorted(map(str, KERNEL.configs(problem)))
        assert KERNEL.source(other, KERNEL.configs(problem)[0]) == KERNEL.source(problem, KERNEL.configs(problem)[0])


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "tf32"},
        {"layout": "channels_first"},
        {"stride": 2},
        {"accumulate": True},
        {"sm_count": 32},
        {"alignment": 8},
        {"weight": (64, 64, 1, 1)},
        {"weight": (64, 64, 5, 5)},
        {"weight": (60, 64, 3, 3)},
        {"weight": (64, 16, 3, 3), "groups": 4},
        {"input": (2, 512, 19, 59), "weight": (64, 512, 3, 3)},
        {"input": (2, 64, 99, 99), "dilation": 24},
        {"input": (1, 64, 5000, 5000)},
    ],
    ids=str,
)
def test_what_they_decline(fields):
    assert not any(KERNEL.configs(replace(LAYER, direction=direction, **fields)) for direction in DIRECTIONS)
