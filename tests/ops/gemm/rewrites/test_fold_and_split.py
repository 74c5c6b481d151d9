"""Folding a batch into one GEMM, and splitting a convolution into slabs."""

import itertools
import random

import pytest
from msgspec.structs import replace

from pretune.backends.composite import scratch_bytes
from pretune.backends.staging import MOST_SCRATCH
from pretune.backends.steps import Call
from pretune.ops import planner, rewrites
from pretune.schema.conv import DIRECTIONS
from pretune.schema.gemm import Gemm
from pretune.schema.plan import options
from pretune.schema.problem import describe_problem
from tests.ops.test_rewrites import around_defaults, backend_on, offered
from tests.support import arrays, oracle
from tests.support.cases import LARGE, MATRICES, PLAIN, random_problem

SHARED_WEIGHT = Gemm(dtype="f32", batch=384, m=1, n=512, k=512, stride_b=0)


def check(device, problem, name, chosen):
    backend, inputs = backend_on(device), oracle.random_inputs(problem)
    backend.activate()
    built = planner.build(backend, problem, around_defaults(backend, problem, name, chosen))
    oracle.check(problem, inputs, arrays.launch(device, problem, built, inputs))


@pytest.mark.parametrize("shared", ["stride_a", "stride_b"])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"epilogue": "gelu_bias", "alignment": 2},
        {"lda": 24, "ldb": 32, "ldd": 40, "accumulate": True},
        {"ldd": 48, "stride_d": 16, "stride_a": 500, "stride_b": 200},
        {"stride_a": 0, "stride_b": 0, "dtype": "e4m3"},
    ],
    ids=str,
)
def test_a_folded_batch_in_every_layout(shared, fields):
    for m, n, k, trans_a, trans_b in itertools.product((1, 5), (1, 16), (1, 8), (False, True), (False, True)):
        given = {"dtype": "f16", "trans_a": trans_a, "trans_b": trans_b, **fields, shared: 0}
        problem = Gemm(batch=3, m=m, n=n, k=k, **given)
        check("cpu", problem, "fold_batch", dict(offered(problem))["fold_batch"])


@pytest.mark.parametrize(
    ("problem", "inner"),
    [
        (SHARED_WEIGHT, Gemm(dtype="f32", m=384, n=512, k=512)),
        (replace(SHARED_WEIGHT, stride_a=5120), Gemm(dtype="f32", m=384, n=512, k=512, lda=5120)),
        (replace(MATRICES, batch=3, stride_b=0, epilogue="bias"), replace(MATRICES, m=144, epilogue="bias")),
        (
            replace(MATRICES, batch=3, stride_a=0, trans_b=True, ldd=240, stride_d=80),
            replace(MATRICES, n=240, trans_b=True),
        ),
    ],
    ids=describe_problem,
)
def test_folding_copies_nothing_that_lies_as_one_matrix(problem, inner):
    (step,) = rewrites.recipe("fold_batch", dict(offered(problem))["fold_batch"], problem).steps
    assert step.problem == inner


def test_a_batch_that_shares_nothing_is_not_folded():
    assert "fold_batch" not in dict(offered(replace(MATRICES, batch=3)) + offered(MATRICES))


@pytest.mark.parametrize("device", arrays.DEVICES)
@pytest.mark.parametrize("first", range(1, 240, 40))
def test_slabs_of_random_convolutions(device, first):
    for seed in range(first, first + (40 if device == "cpu" else 6), 2):
        problem, rng = random_problem(seed), random.Random(seed)
        axis = rng.randrange(len(problem.stride))
        size = -(-max(problem.input[2 + axis], problem.output[2 + axis]) // rng.choice((2, 3, 5)))
        check(device, problem, "split_space", options(axis=axis, size=size))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_slabs_fit_the_default_limit(direction):
    problem = replace(LARGE, direction=direction)
    chosen = dict(offered(problem))["split_space"]
    recipe = rewrites.recipe("split_space", chosen, problem)
    assert chosen == options(axis=0, size=32)
    assert scratch_bytes(recipe) <= MOST_SCRATCH < scratch_bytes(rewrites.recipe("layout", (), problem))
    assert [step.problem.layout for step in recipe.steps if isinstance(step, Call)] == ["channels_last"] * 4
    assert recipe.full_precision == (direction != "backward_filter")


def test_a_small_convolution_is_not_split():
    assert "split_space" not in dict(offered(replace(PLAIN, layout="channels_first")))
