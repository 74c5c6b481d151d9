"""The Triton kernels for attention in f32: in Triton's interpreter, and compiled on a GPU."""

import numpy as np
import pytest
from msgspec.structs import replace

from pretune.backends.triton import source
from pretune.ops import planner
from pretune.ops.attention.gpu import KERNELS
from tests.ops.attention.test_plans import check_plans
from tests.support import arrays
from tests.support.attention import attention, check, random_inputs
from tests.support.interpreter import interpreted
from tests.support.kernels import WAYS, plan_of
from tests.support.programs import need_module
from tests.support.tuning import profiler_on

KINDS = [
    {},
    {"kv_heads": 1, "causal": True, "q_len": 140, "kv_len": 291, "heads_first": "qkv", "batch": 1},
    {"mask": "bool", "kv_len": 9, "scale": -0.2, "value_dim": 5},
    {"q_len": 1, "kv_len": 50, "mask": "bool", "mask_axes": "bk", "v_strides": (0, 0, 1025)},
]
on_each_size = pytest.mark.parametrize("size", [40, 128, 259])


def problem_of(size, **fields):
    return attention(dtype="f32", heads=2, head_dim=size, **fields)


def choices(problem):
    return [(kernel, config) for kernel in KERNELS for config in kernel.configs(problem)]


def run(way, problem, place, inputs):
    need_module("triton")
    need_module("torch")
    kernel, config = choices(problem)[place % len(choices(problem))]
    if way == "interpreter":
        return interpreted(problem, kernel.source(problem, config), inputs)
    built = planner.build(profiler_on(0).backend, problem, plan_of(kernel.name, config))
    return arrays.launch(0, problem, built, inputs)


@pytest.mark.parametrize("way", WAYS)
@on_each_size
@pytest.mark.parametrize("kind", range(len(KINDS)))
def test_each_kind_and_tile(way, size, kind):
    inputs = random_inputs(problem := problem_of(size, **KINDS[kind]))
    check(problem, inputs, run(way, problem, 5 * kind, inputs))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [64, 256])
def test_nan_and_infinity_stay_in_their_row_or_column_with_offsets_of_64_bits(way, size, monkeypatch):
    monkeypatch.setattr(source, "_MOST_IN_32_BITS", 0)
    problem = problem_of(size)
    inputs, lost = random_inputs(problem), np.zeros(problem.shape_of("y"), bool)
    inputs["q"][0, 1, -1, -1], inputs["v"][1, 0, -1, 7] = np.nan, np.inf
    lost[0, 1, -1] = lost[1, 0, :, 7] = True
    assert np.array_equal(~np.isfinite(run(way, problem, 0, inputs)["y"]), lost)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "keys"), [(1024, 200), (256, 4099), (64, 4099)])
def test_the_search_accepts_their_long_sums(size, keys):
    kernel, config = choices(problem := problem_of(size, kv_len=keys))[0]
    check_plans(0, problem, [plan_of(kernel.name, config)])


@pytest.mark.parametrize("fields", [{"dtype": "f16"}, {"training": True}, {"mask": "additive"}], ids=str)
@on_each_size
def test_what_they_decline(size, fields):
    assert choices(problem_of(size)) and not choices(replace(problem_of(size), **fields))
