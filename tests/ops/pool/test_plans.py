"""Every pooling plan computes its problem, with PyTorch's ties and NaNs."""

import numpy as np
import pytest

from pretune import BadInput, Runtime
from pretune.ops import planner
from pretune.schema.plan import describe_plan
from pretune.schema.problem import describe_problem
from pretune.search.measure.arena import Arena
from pretune.search.space import Space, engine_of
from pretune.search.verify import Rejected, Verifier
from tests.support import arrays, oracle
from tests.support.cases import MAXIMUM, POOLS, random_pool
from tests.support.tuning import profiler_on

pytestmark = pytest.mark.parametrize("device", arrays.DEVICES)


def check_plans(device, problem):
    """Two plans of each engine, against the tests' oracle and the search's reference."""
    profiler, inputs, by_engine = profiler_on(device), oracle.random_inputs(problem), {}
    if problem.mode == "max" and "x" in inputs:
        draw = np.random.default_rng(1).random(problem.input)
        inputs["x"][draw < 0.04], inputs["x"][draw > 0.5], inputs["x"][draw > 0.75] = np.nan, 1, -np.inf
    space = Space(profiler.backend, 0)
    for plan in (*space.listed(problem), *space.everything(problem)):
        by_engine.setdefault(engine_of(plan), []).append(plan)
    assert len(by_engine) >= 2 or problem.window == (90, 99)
    with Arena(profiler, problem) as arena:
        verifier = Verifier(arena, list)
        for plan in {plans[end] for plans in by_engine.values() for end in (0, len(plans) // 2)}:
            try:
                executable = planner.build(profiler.backend, problem, plan)
                verifier.verify(engine_of(plan), executable)
                oracle.check(problem, inputs, arrays.launch(device, problem, executable, inputs))
            except (AssertionError, Rejected) as error:
                pytest.fail(f"{error}: {describe_plan(plan)} for {problem}", pytrace=False)


@pytest.mark.parametrize("problem", POOLS, ids=describe_problem)
def test_every_kind(device, problem):
    check_plans(device, problem)


@pytest.mark.parametrize("first", range(0, 80, 8))
def test_random_problems(device, first):
    for seed in range(first, first + 8):
        check_plans(device, random_pool(seed))


def test_on_arrays_indices_are_written_only_when_asked_for(device):
    runtime, inputs = Runtime(device=device), oracle.random_inputs(MAXIMUM)
    x, window = (
        arrays.place(device, MAXIMUM, inputs)["x"].array,
        {"mode": "max", "window": 3, "stride": 2, "padding": 1},
    )
    y, (_, indices) = runtime.pool(x, **window), runtime.pool(x, return_indices=True, **window)
    oracle.check(MAXIMUM, inputs, {"y": arrays.to_host(y), "indices": arrays.to_host(indices)})
    assert y.strides[1] == y.itemsize and runtime.stats()["plans"] == 1
    with pytest.raises(BadInput, match="needs indices"):
        runtime.pool_backward(y, x.shape, **window)
    with pytest.raises(BadInput, match="an average has no indices"):
        runtime.pool(x, mode="average", window=2, return_indices=True)
    with pytest.raises(BadInput, match="'window': spans 99"):
        runtime.pool(x, mode="max", window=99)
    assert runtime.pool(x[:, :, :1], mode="max", window=(1, 2)).shape == (2, 16, 1, 8)
