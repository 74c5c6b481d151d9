"""The plain loops' kernels, in Triton's interpreter. test_plans.py runs them on a GPU."""

from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from pretune.backends.passes import Passes
from tests.support.attention import KINDS, attention, check, random_inputs
from tests.support.interpreter import Interpreted, interpreted_as
from tests.support.programs import need_module

SMALL = {"batch": 2, "heads": 2, "q_len": 40, "dtype": "f32", "training": True}
PROBLEMS = {
    "grouped and causal": attention(**SMALL, kv_heads=1, causal=True, kv_len=70, head_dim=72, value_dim=24),
    "boolean mask": attention(**SMALL | {"dtype": "f64"}, mask="bool", head_dim=8, value_dim=80),
    "additive mask": attention(**SMALL | {"dtype": "f16", "training": False}, mask="additive", kv_len=33),
}


def sources(problem):
    from pretune.ops.attention.kernels import loop

    return loop.sources(problem)


def built(problem):
    return Passes(problem, [*map(Interpreted, sources(problem))])


def run(problem, inputs):
    for name in ("torch", "triton", "cuda.bindings"):
        need_module(name)
    return interpreted_as(partial(built, problem), problem, inputs)


@pytest.mark.parametrize("kind", PROBLEMS)
def test_both_passes_are_right(kind):
    inputs = random_inputs(PROBLEMS[kind])
    check(PROBLEMS[kind], inputs, run(PROBLEMS[kind], inputs))


def test_both_passes_drop_the_same_weights():
    problem = attention(**SMALL, dropout=0.5)
    inputs = random_inputs(problem)
    found, undropped = run(problem, inputs), run(replace(problem, dropout=None), inputs)
    assert np.mean(found["y"] != undropped["y"]) > 0.9
    pairs = (inputs["dy"], found["y"]), (found["dv"], inputs["v"])
    np.testing.assert_allclose(*(np.einsum("bhld,bhle->bhde", *pair) for pair in pairs), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [(8, 6), (9, 0), (12, 0)])
def test_f64_and_the_kernels_around_cudnn_compile(capability):
    need_module("cuda.bindings")
    from pretune.backends.cuda.compiler import compile_source
    from pretune.ops.attention.kernels.staging import Staging

    staging = Staging(KINDS["padded with dropout"], (4, 512, 512))
    forward, backward = staging.problem.passes()
    for source in (sources(PROBLEMS["boolean mask"])[0], staging.before(backward), staging.after(forward)):
        assert compile_source(source.kernels[0].source, capability).startswith(b"\x7fELF")
