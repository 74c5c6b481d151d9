"""The kernel for dense convolutions with an epilogue."""

import random
from contextlib import suppress

import pytest
from msgspec.structs import replace

from pretune.ops.conv.kernels.fused import source
from pretune.schema.conv import ACTIVATIONS, RESIDUALS, Conv
from pretune.schema.errors import ProblemError
from tests.support import oracle
from tests.support.interpreter import interpreted
from tests.support.kernels import OwnKernel
from tests.support.programs import need_module

KERNEL = OwnKernel("fused_conv", needs_hopper=True)  # its largest tiles need Hopper's shared memory


def random_case(seed):
    rng = random.Random(seed)
    while True:
        channels = rng.choice((16, 48, 64, 96, 128))
        with suppress(ProblemError):
            problem = Conv(
                dtype=rng.choice(("f16", "bf16")),
                input=(rng.randint(1, 3), channels, *rng.choices((1, 7, 16), k=2)),
                weight=(rng.choice((8, 64, 72, 264)), channels, *rng.choices((1, 1, 2, 3), k=2)),
                layout="channels_last",
                stride=rng.choices((1, 1, 2, 3), k=2),
                dilation=rng.choices((1, 1, 2), k=2),
                padding=rng.choices((0, 0, 0, 1, 3, (2, 0), (0, 1)), k=2),
                bias=rng.random() < 0.7,
                activation=rng.choice(ACTIVATIONS),
                residual=rng.choice(RESIDUALS),
            )
            if configs := KERNEL.configs(problem):
                return problem, rng.choice(configs)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(20))
def test_any_tile_of_any_problem(seed):
    KERNEL.check(*random_case(seed))


@pytest.mark.parametrize("seed", range(12))
def test_any_tile_of_any_problem_in_the_interpreter(seed):
    need_module("triton")
    problem, config = random_case(seed)
    problem = replace(problem, dtype="f16")  # it cannot multiply bf16
    inputs = oracle.random_inputs(problem)
    oracle.check(problem, inputs, interpreted(problem, source(problem, config), inputs))


def test_it_compiles_once_for_every_size():
    need_module("triton")
    problem, config = random_case(0)
    larger = replace(problem, input=(70, problem.input[1], 99, 64))
    assert KERNEL.compiles(problem) and KERNEL.source(problem, config) == KERNEL.source(larger, config)
