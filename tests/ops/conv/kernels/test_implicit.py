"""The kernel for small convolutions: in Triton's interpreter, and compiled on a GPU."""

import pytest
from msgspec.structs import replace

from pretune.ops.conv.kernels.implicit import KERNEL
from pretune.schema.conv import RESIDUALS, Conv
from tests.support.kernels import WAYS, OwnKernel, check_triton, redrawn

LAST_STAGE = Conv(dtype="bf16", input=(1, 512, 7, 7), weight=(512, 512, 3, 3), padding=1, layout="channels_last")


@redrawn
def random_problem(rng, seed):
    axes, channels, fused = rng.choice((1, 2, 2, 2)), rng.choice((16, 40, 136, 21)), rng.random() < 0.4
    problem = Conv(
        dtype="f16",
        input=(rng.randint(1, 3), channels, *rng.choices((1, 4, 7, 10), k=axes)),
        weight=(rng.choice((16, 72, 19)), channels, *rng.choices((1, 1, 2, 3), k=axes)),
        direction=rng.choice(("forward", "backward_data", "backward_data")),
        layout="channels_last",
        stride=rng.choices((1, 1, 1, 2), k=axes),
        dilation=rng.choices((1, 1, 2), k=axes),
        padding=rng.choices((0, 0, 1, 4, (2, 0), (0, 1)), k=axes),
        alignment=rng.choice((16, 16, 4)),
        bias=rng.random() < 0.5,
        activation=rng.choice(("relu", "swish")) if fused else "identity",
        residual=rng.choice(RESIDUALS) if fused else None,
    )
    configs = KERNEL.configs(problem)
    return configs and (problem, rng.choice(configs))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(24))
def test_any_tile_of_any_problem(way, seed):
    problem, config = random_problem(seed)
    if way == "gpu" and seed % 2:  # the interpreter has no product of those
        problem = replace(problem, dtype="bf16")
    check_triton(way, KERNEL, problem, config)


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["forward", "backward_data"])
def test_few_pixels_with_many_terms_are_first_tried_in_parts_and_it_compiles(direction):
    problem = replace(LAST_STAGE, direction=direction)
    assert KERNEL.configs(problem)[0].parts > 1 and OwnKernel("implicit").compiles(problem)


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "tf32"},
        {"accumulate": True},
        {"layout": "channels_first"},
        {"direction": "backward_filter"},
        {"direction": "backward_data", "stride": 2},
        {"input": (64, 512, 7, 7)},
    ],
    ids=str,
)
def test_what_it_declines(fields):
    assert not KERNEL.configs(replace(LAST_STAGE, **fields))
