"""The repair step alone. A test's result starts out as NaN, so the step has to compute all of it."""

import pytest
from msgspec.structs import replace

from pretune.backends.triton.compiler import compile_triton
from pretune.backends.triton.steps import program_for
from pretune.ops.conv.kernels.repair import Repair
from pretune.schema.conv import DIRECTIONS, RESIDUALS, Conv
from tests.support import arrays, oracle
from tests.support.interpreter import interpreted
from tests.support.kernels import WAYS, random_options, redrawn
from tests.support.programs import need_module
from tests.support.tuning import profiler_on

STEM = Conv(dtype="bf16", input=(2, 3, 32, 32), weight=(16, 3, 7, 7), stride=2, layout="channels_last")


@redrawn
def random_problem(rng, seed):
    axes, groups, direction = rng.randint(1, 3), rng.choice((1, 1, 3)), DIRECTIONS[seed % 3]
    channels, fused = rng.randint(1, 2), direction != "backward_filter" and rng.random() < 0.5
    problem = Conv(
        dtype=rng.choice(("f16", "f32", "f64")),
        input=(rng.randint(1, 3), groups * channels, *rng.choices((1, 4, 7), k=axes)),
        weight=(groups * rng.randint(1, 3), channels, *rng.choices((1, 2, 3), k=axes)),
        groups=groups,
        direction=direction,
        layout=rng.choice(("channels_first", "channels_last")),
        activation=rng.choice(("relu", "leaky_relu")) if fused else "identity",
        residual=rng.choice(RESIDUALS) if fused else None,
        **random_options(rng, axes, direction),
    )
    return problem.flops < 8000 and problem.result.size < (30 if direction == "backward_filter" else 600) and problem


def repaired(way, problem, inputs):
    need_module("triton")
    if way == "gpu":
        return arrays.launch(0, problem, profiler_on(0).backend.kernel(Repair(problem), {}), inputs)
    return interpreted(problem, program_for(Repair(problem)), inputs)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(18))
def test_it_follows_the_definition(way, seed, monkeypatch):
    if seed % 5 == 0:
        monkeypatch.setattr("pretune.backends.triton.source._MOST_IN_32_BITS", 0)
    inputs = oracle.random_inputs(problem := random_problem(seed))
    oracle.check(problem, inputs, repaired(way, problem, inputs))
    if seed < 6:
        oracle.check_contained(problem, inputs, lambda given: repaired(way, problem, given))


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_several_tiles_and_long_sums(direction):
    inputs = oracle.random_inputs(problem := replace(STEM, direction=direction))
    oracle.check(problem, inputs, repaired("gpu", problem, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_one_code_serves_all_sizes(direction):
    need_module("triton")
    sizes = (STEM.input, (5, 3, 61, 47))
    (source,) = {Repair(replace(STEM, direction=direction, input=each)).kernel().source for each in sizes}
    assert compile_triton(source, (7, 5)).startswith(b"\x7fELF")
