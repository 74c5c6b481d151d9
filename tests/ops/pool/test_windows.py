"""The kernel that unrolls small windows: in Triton's interpreter, and compiled on a GPU."""

from math import prod

import numpy as np
import pytest
from msgspec.structs import replace

from pretune import Runtime
from pretune.ops import planner
from pretune.ops.pool.kernels.windows import KERNEL
from pretune.schema.pool import Pool
from tests.support import arrays, oracle
from tests.support.interpreter import interpreted
from tests.support.kernels import WAYS, plan_of, redrawn
from tests.support.programs import need_module
from tests.support.tuning import profiler_on


@redrawn
def random_problem(rng, seed):
    axes = rng.choice((1, 2, 2, 2, 3))
    window = rng.choices((1, 2, 2, 3, 3, 4), k=axes)
    problem = Pool(
        dtype=rng.choice(("f16", "f16", "f32", "f64")),
        mode=("max", "average")[seed % 2],
        direction=("forward", "backward")[seed // 2 % 2],
        layout=("channels_first", "channels_last")[seed // 4 % 2],
        input=(rng.randint(1, 3), rng.choice((1, 3, 8)), *rng.choices((3, 7, 8, 16), k=axes)),
        window=window,
        stride=rng.choices((1, 2, 2, 3), k=axes),
        padding=[rng.choice((0, taps // 2, (0, taps // 2))) for taps in window],
        ceil=rng.random() < 0.4,
        count_padding=rng.random() < 0.5,
        alignment=rng.choice((16, 16, 8)),
    )
    configs = prod(problem.input) < 2000 and prod(window) < 20 and KERNEL.configs(problem)
    return configs and (problem, rng.choice(configs))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(40))
def test_any_tile_of_any_problem_with_ties_and_nans(way, seed, monkeypatch):
    need_module("triton")
    if seed % 5 == 0:
        monkeypatch.setattr("pretune.backends.triton.source._MOST_IN_32_BITS", 0)
    problem, config = random_problem(seed)
    if way == "gpu" and problem.dtype == "f16" and seed % 3:  # the interpreter rounds those differently
        problem = replace(problem, dtype="bf16")
    inputs = oracle.random_inputs(problem)
    if problem.mode == "max" and "x" in inputs:
        draw = np.random.default_rng(seed).random(problem.input)
        inputs["x"][draw < 0.04], inputs["x"][draw > 0.5], inputs["x"][draw > 0.75] = np.nan, 1, -np.inf
    if way == "gpu":
        built = planner.build(profiler_on(0).backend, problem, plan_of(KERNEL.name, config))
        oracle.check(problem, inputs, arrays.launch(0, problem, built, inputs))
    else:
        oracle.check(problem, inputs, interpreted(problem, KERNEL.source(problem, config), inputs))


@pytest.mark.gpu
def test_a_plane_of_more_than_2_to_the_31_elements():
    import cupy

    runtime, side, window = Runtime(), 46400, {"mode": "max", "window": 8}
    x = cupy.zeros((1, 1, side, side), "f2")
    x[0, 0, -2, -3] = 7
    y, indices = runtime.pool(x, return_indices=True, **window)
    assert (y[0, 0, -1, -1], y.sum(), indices[0, 0, -1, -1]) == (7, 7, side * side - side - 3)
    runtime.pool_backward(2 * y, x.shape, indices=indices, out=x, **window)
    assert x[0, 0, -2, -3] == 14 and cupy.count_nonzero(x[0, 0, -64:]) == 1
    del x
    cupy.get_default_memory_pool().free_all_blocks()
