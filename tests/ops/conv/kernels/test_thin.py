"""The tensor-core kernels for convolutions of few channels."""

import random

import pytest
from msgspec.structs import replace

from pretune.schema.conv import ACTIVATIONS, DIRECTIONS, Conv
from pretune.schema.problem import describe_problem
from tests.support.kernels import OwnKernel, redrawn

KERNEL = OwnKernel("thin", "thin_filter", needs_hopper=True)
STEM = Conv(dtype="bf16", input=(2, 3, 37, 48), weight=(64, 3, 7, 7), stride=2, padding=3, layout="channels_last")
SHAPES = [
    STEM,
    replace(STEM, dtype="tf32", layout="channels_first", weight=(24, 3, 7, 7)),
    Conv(dtype="f16", input=(2, 1, 1003), weight=(80, 1, 10), stride=5),
    Conv(dtype="bf16", input=(2, 3, 4, 12, 32), weight=(16, 3, 3, 7, 7), stride=(1, 2, 2), padding=(1, 3, 3)),
    Conv(dtype="f16", input=(300, 24, 9, 9), weight=(24, 8, 3, 3), groups=3, padding=1, layout="channels_last"),
]
KINDS = [replace(shape, direction=direction) for shape in SHAPES for direction in ("forward", "backward_filter")]


@redrawn
def random_problem(rng, seed):
    rank, groups, is_forward = rng.choice((1, 2, 2, 3)), rng.choice((1, 1, 2, 3)), rng.random() < 0.5
    channels, fused = rng.choice((1, 2, 3, 5, 8) if is_forward else (1, 3, 4, 6, 16)), rng.random() < 0.4
    sizes = ((7, 64, 257, 600), (1, 7, 16, 33, 40), (1, 3, 8, 18))[rank - 1]
    problem = Conv(
        dtype=rng.choice(("f16", "bf16", "tf32")),
        input=(rng.randint(1, 4), groups * channels, *rng.choices(sizes, k=rank)),
        weight=(groups * rng.choice((2, 3, 8, 20, 32, 72)), channels, *rng.choices((1, 2, 3, 5), k=rank)),
        groups=groups,
        direction="forward" if is_forward else "backward_filter",
        layout=rng.choice(("channels_first", "channels_last")),
        stride=rng.choices((1, 1, 2, 3), k=rank),
        dilation=rng.choices((1, 1, 1, 2), k=rank),
        padding=rng.choices((0, 1, 2, 11, (3, 0), (0, 1)), k=rank),
        alignment=rng.choice((16, 16, 8, 4, 2)),
        bias=is_forward and fused,
        activation=rng.choice(ACTIVATIONS) if is_forward and fused else "identity",
        residual=rng.choice((None, "before_activation", "after_activation")) if is_forward and fused else None,
    )
    return KERNEL.configs(problem) and problem


@pytest.mark.gpu
@pytest.mark.parametrize("problem", KINDS, ids=describe_problem)
def test_the_likeliest_tile(problem):
    KERNEL.check(problem, KERNEL.configs(problem)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_any_tile_of_any_problem(seed):
    problem = random_problem(seed)
    KERNEL.check(problem, random.Random(seed).choice(KERNEL.configs(problem)))


@pytest.mark.parametrize("problem", KINDS[:4], ids=describe_problem)
def test_they_compile(problem):
    assert KERNEL.compiles(problem)


@pytest.mark.parametrize("problem", KINDS[:2], ids=describe_problem)
def test_every_size_has_the_same_tiles_and_machine_code(problem):
    others = [replace(problem, input=size) for size in ((1, 3, 7, 7), (256, 3, 224, 224), (3, 3, 1001, 333))]
    for other in others:
        assert sorted(map(str, KERNEL.configs(other))) == sorted(map(str, KERNEL.configs(problem)))
        assert KERNEL.source(other, KERNEL.configs(problem)[0]) == KERNEL.source(problem, KERNEL.configs(problem)[0])


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "f32"},
        {"accumulate": True},
        {"sm_count": 32},
        {"weight": (3, 1, 7, 7), "groups": 3},
        {"input": (2, 128, 37, 48), "weight": (64, 128, 3, 3)},
        {"input": (1, 3, 20000, 20000)},
    ],
    ids=str,
)
def test_what_they_decline(fields):
    assert not any(KERNEL.configs(replace(STEM, direction=direction, **fields)) for direction in DIRECTIONS)
