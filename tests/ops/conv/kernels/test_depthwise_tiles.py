"""The Triton kernel for depthwise convolutions, channels last: in Triton's interpreter, and compiled on a GPU."""

import pytest
from msgspec.structs import replace

from pretune.backends.triton import source
from pretune.ops.conv.kernels.depthwise_tiles import KERNEL
from pretune.schema.conv import DIRECTIONS, Conv
from tests.support.kernels import WAYS, OwnKernel, check_triton, random_options, redrawn

STRIDED = Conv(
    dtype="bf16", input=(3, 24, 9, 11), weight=(24, 1, 3, 3), groups=24, stride=2, padding=1, layout="channels_last"
)
on_both = pytest.mark.parametrize("way", WAYS)


@redrawn
def random_problem(rng, seed):
    direction = DIRECTIONS[seed % 3]
    channels, axes = rng.choice((3, 8, 20, 72, 144)), rng.choice((1, 2, 2, 2))
    problem = Conv(
        dtype=rng.choice(("f16", "bf16", "f32", "tf32")),
        input=(rng.randint(1, 3), channels, *rng.choices((1, 4, 7, 10), k=axes)),
        weight=(channels, 1, *rng.choices((1, 2, 3, 3, 5), k=axes)),
        groups=channels,
        direction=direction,
        layout="channels_last",
        **random_options(rng, axes, direction),
    )
    configs = KERNEL.configs(problem)
    return configs and (problem, rng.choice(configs[:60]))


@on_both
@pytest.mark.parametrize("seed", range(24))
def test_any_tile_of_any_problem(way, seed):
    check_triton(way, KERNEL, *random_problem(seed))


@on_both
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_lanes_that_take_several_tiles_with_offsets_of_64_bits(way, direction, monkeypatch):
    monkeypatch.setattr(source, "_MOST_IN_32_BITS", 0)
    monkeypatch.setattr("pretune.ops.conv.kernels.depthwise_tiles.HOPPER_SMS", 0)
    problem = replace(STRIDED, direction=direction, input=(7, 24, 9, 11))
    check_triton(way, KERNEL, problem, KERNEL.configs(problem)[0])


@pytest.mark.slow
@pytest.mark.parametrize("direction", DIRECTIONS[1:])
def test_every_size_has_the_same_code_and_it_compiles(direction):
    problem = replace(STRIDED, direction=direction)
    assert OwnKernel(KERNEL.name).has_one_code(problem, (9, 24, 112, 111), KERNEL.configs(problem)[0])


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "f64"},
        {"accumulate": True},
        {"activation": "relu"},
        {"residual": "before_activation"},
        {"layout": "channels_first"},
        {"weight": (48, 1, 3, 3)},
        {"weight": (24, 1, 31, 31), "padding": 15},
    ],
    ids=str,
)
def test_what_it_declines(fields):
    assert KERNEL.configs(STRIDED) and not KERNEL.configs(replace(STRIDED, **fields))
