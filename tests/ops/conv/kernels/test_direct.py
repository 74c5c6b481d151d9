"""The Triton kernel for depthwise and few-channel convolutions: in Triton's interpreter, and compiled on a GPU."""

import pytest
from msgspec.structs import replace

from pretune.backends.triton import source
from pretune.ops.conv.kernels.direct import KERNEL, Config
from pretune.schema.conv import DIRECTIONS, Conv
from pretune.schema.tensor import LAYOUTS
from tests.support.kernels import WAYS, OwnKernel, check_triton, random_options, redrawn

DEPTHWISE = Conv(dtype="f16", input=(2, 6, 3, 5, 7), weight=(6, 1, 3, 3, 3), groups=6, padding=1)
on_both = pytest.mark.parametrize("way", WAYS)


@redrawn
def random_problem(rng, seed):
    groups, channels, filters = rng.choice(((6, 1, 1), (5, 1, 1), (2, 1, 2), (1, 1, 6), (1, 3, 2), (2, 2, 3)))
    direction = DIRECTIONS[seed % 3]
    problem = Conv(
        dtype=rng.choice(("f16", "bf16", "f32", "tf32")),
        input=(rng.randint(1, 3), groups * channels, *rng.choices((1, 3, 4, 9), k=3)),
        weight=(groups * filters, channels, *rng.choices((1, 2, 3), k=3)),
        groups=groups,
        direction=direction,
        layout=rng.choice(LAYOUTS),
        **random_options(rng, 3, direction),
    )
    configs = KERNEL.configs(problem)
    return configs and (problem, rng.choice(configs[:40]))


@on_both
@pytest.mark.parametrize("seed", range(24))
def test_any_tile_of_any_problem(way, seed):
    check_triton(way, KERNEL, *random_problem(seed))


@on_both
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_depthwise_with_offsets_of_64_bits(way, layout, direction, monkeypatch):
    monkeypatch.setattr(source, "_MOST_IN_32_BITS", 0)
    problem = replace(DEPTHWISE, layout=layout, direction=direction)
    check_triton(way, KERNEL, problem, KERNEL.configs(problem)[0])


@pytest.mark.slow
@pytest.mark.parametrize("direction", DIRECTIONS[1:])
def test_every_size_has_the_same_code_and_it_compiles(direction):
    problem = replace(DEPTHWISE, direction=direction, layout="channels_last")
    assert OwnKernel(KERNEL.name).has_one_code(problem, (9, 6, 16, 112, 111), Config(1, 2, 2, 1, 2, 1))


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "f64"},
        {"accumulate": True},
        {"activation": "relu"},
        {"residual": "before_activation"},
        {"sm_count": 32},
        {"weight": (64, 6, 3, 3, 3), "groups": 1},
        {"weight": (6, 1, 1, 31, 31), "padding": 15},
    ],
    ids=str,
)
def test_what_it_declines(fields):
    assert KERNEL.configs(DEPTHWISE) and not KERNEL.configs(replace(DEPTHWISE, **fields))
