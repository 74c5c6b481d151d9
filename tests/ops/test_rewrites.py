"""Every rewrite that applies to a problem computes that problem, on both back ends."""

import random
from collections import Counter
from functools import cache

import pytest
from msgspec.structs import replace

from pretune.backends.composite import scratch_bytes
from pretune.backends.steps import Call, Copy
from pretune.ops import planner, rewrites, table
from pretune.ops.conv.rewrites import split_batch
from pretune.ops.gemm.rewrites import split_matrix
from pretune.ops.table import open_backend
from pretune.schema.conv import DIRECTIONS, Conv
from pretune.schema.errors import PlanError
from pretune.schema.gemm import Gemm
from pretune.schema.plan import Composite, Inner, describe_plan, options
from pretune.schema.problem import OPS, describe_problem
from pretune.schema.record import DEFAULT_WORKSPACE_LIMIT, Policy
from pretune.search.space import Space
from tests.support import arrays, oracle
from tests.support.cases import EVERY_KIND, LARGE, MATRICES, PLAIN, STEM, random_problem

backend_on = cache(open_backend)
SEEDS = range(400)
HEAD = [  # GPT-2's, in training
    Gemm(dtype="bf16", m=16384, n=50257, k=768, trans_b=True),
    Gemm(dtype="bf16", m=50257, n=768, k=16384, trans_a=True),
    Gemm(dtype="bf16", m=16384, n=768, k=50257),
]


def offered(problem):
    return list(dict.fromkeys((*rewrites.variants(problem), *rewrites.rescues(problem))))


def around_defaults(backend, problem, name, chosen):
    inner = rewrites.recipe(name, chosen, problem).inner_problems
    return Composite(
        name, chosen, tuple(Inner(each, next(planner.defaults(backend, each, Policy())).plan) for each in inner)
    )


def check_rewrites(device, problem):
    backend, inputs = backend_on(device), oracle.random_inputs(problem)
    backend.activate()
    plans = [around_defaults(backend, problem, *variant) for variant in offered(problem)]
    for plan in [next(planner.defaults(backend, problem, Policy())).plan, *plans]:
        try:
            oracle.check(problem, inputs, arrays.launch(device, problem, planner.build(backend, problem, plan), inputs))
        except (AssertionError, PlanError) as error:
            pytest.fail(f"{error}: {describe_plan(plan)} for {problem}", pytrace=False)


@pytest.mark.parametrize("device", arrays.DEVICES)
@pytest.mark.parametrize("problem", EVERY_KIND, ids=describe_problem)
def test_every_kind_of_problem(device, problem):
    check_rewrites(device, problem)


@pytest.mark.parametrize("device", arrays.DEVICES)
@pytest.mark.parametrize("first", SEEDS[::10])
def test_random_problems(device, first):
    for seed in range(first, first + (10 if device == "cpu" else 5)):
        check_rewrites(device, random_problem(seed))


@pytest.mark.parametrize("first", range(0, 160, 20))
def test_a_rewrite_that_calls_itself_valid_is_right_where_it_was_never_offered(first):
    backend, checked = backend_on("cpu"), 0
    choices = list(dict.fromkeys(each for problem in (*EVERY_KIND, *HEAD) for each in offered(problem)))
    choices += [("split_matrix", options(columns=columns, size=128)) for columns in (0, 1)]
    for seed in range(first, first + 20):
        problem = random_problem(seed)
        valid = [each for each in choices if rewrites.is_valid(*each, problem) and each not in offered(problem)]
        inputs = oracle.random_inputs(problem)
        for variant in random.Random(seed).sample(valid, min(4, len(valid))):
            built = planner.build(backend, problem, around_defaults(backend, problem, *variant))
            oracle.check(problem, inputs, arrays.launch("cpu", problem, built, inputs))
            checked += 1
    assert checked > 40


def test_the_problems_above_reach_every_rewrite():
    problems = (*EVERY_KIND, *map(random_problem, SEEDS), *HEAD, LARGE)
    reached = Counter(name for problem in problems for name, _ in offered(problem))
    assert set(reached) == {name for op in OPS for name in table.rewrites(op)}


def test_a_pointwise_convolution_becomes_a_gemm_with_no_copy():
    for direction in DIRECTIONS:
        problem = replace(PLAIN, weight=(24, 16, 1, 1), padding=0, direction=direction)
        recipe = rewrites.recipe("patches", options(per_sample=0), problem)
        assert [type(step) for step in recipe.steps] == [Call]
        assert not recipe.scratch


def test_splitting_off_a_ragged_edge_leaves_the_factors_alone():
    head = Gemm(dtype="bf16", m=1024, n=50257, k=768, trans_b=True)
    recipe = rewrites.recipe("ragged", (), head)
    assert [step.target.buffer for step in recipe.steps if isinstance(step, Copy)] == ["d"]


@pytest.mark.parametrize("problem", HEAD, ids=describe_problem)
def test_a_search_starts_with_parts_that_are_padded_within_the_default_limit(problem):
    backend = backend_on("cpu")
    plan = next(Space(backend, 1 << 30).rewritten(problem))
    assert (plan.rewrite, {part.plan.rewrite for part in plan.inner}) == ("split_matrix", {"pad"})
    assert planner.build(backend, problem, plan).workspace_bytes <= DEFAULT_WORKSPACE_LIMIT


@pytest.mark.parametrize("device", arrays.DEVICES)
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"m": 257, "n": 257, "epilogue": "relu_bias"},  # the last part is one row or column
        {"m": 300, "n": 389, "batch": 2, "stride_b": 0, "ldd": 391, "accumulate": True, "alignment": 2},
    ],
)
def test_a_matrix_in_parts(device, trans_a, trans_b, fields, monkeypatch):
    problem = Gemm(dtype="f16", k=13, trans_a=trans_a, trans_b=trans_b, **fields)
    whole = scratch_bytes(rewrites.recipe("pad", options(row_bytes=128), problem))
    monkeypatch.setattr(split_matrix, "MOST_SCRATCH", 0.7 * whole)
    backend, inputs = backend_on(device), oracle.random_inputs(problem)
    backend.activate()
    variants = [chosen for name, chosen in offered(problem) if name == "split_matrix"]
    assert [dict(chosen)["columns"] for chosen in variants] == [0, 1]
    for chosen in variants:
        parts = rewrites.recipe("split_matrix", chosen, problem).inner_problems
        inner = (Inner(part, around_defaults(backend, part, "pad", options(row_bytes=16))) for part in parts)
        plan = Composite("split_matrix", chosen, tuple(inner))
        oracle.check(problem, inputs, arrays.launch(device, problem, planner.build(backend, problem, plan), inputs))


def test_an_aligned_gemm_is_not_padded():
    assert "pad" not in dict(offered(MATRICES))
    assert "split_matrix" not in dict(offered(replace(HEAD[0], n=50304)))


def test_a_tensor_past_two_to_the_31_is_split_evenly():
    huge = Conv(dtype="bf16", input=(33, 64, 1024, 1024), weight=(64, 64, 3, 3), padding=1, layout="channels_last")
    assert list(split_batch.variants(huge)) == [{"samples": 17}]
    calls = split_batch.recipe(huge, 17).steps
    assert [call.problem.input[0] for call in calls] == [17, 16]
    assert calls[1].offsets == (17 << 27, 0, 17 << 27)


def test_splitting_a_16_bit_filter_gradient_is_not_full_precision():
    gradient = replace(PLAIN, direction="backward_filter")
    assert not split_batch.recipe(gradient, 1).full_precision
    assert split_batch.recipe(replace(gradient, dtype="f32"), 1).full_precision


def test_scratch_counts_as_workspace_and_a_small_limit_splits_the_batch():
    problem, backend = replace(PLAIN, accumulate=True), backend_on("cpu")
    whole = next(planner.defaults(backend, problem, Policy())).executable.workspace_bytes
    assert whole >= problem.operands()[2].nbytes
    plan, executable = next(planner.defaults(backend, problem, Policy(whole // 2)))
    assert (plan.rewrite, executable.workspace_bytes <= whole // 2) == ("split_batch", True)


@pytest.mark.parametrize(
    "change",
    [
        {"rewrite": "unheard_of"},
        {"options": options(fold=3, unroll=0, vectors=1)},
        {"options": options(fold=2, unroll=0, vectors=1)},
        {"inner": ()},
    ],
)
def test_a_plan_that_does_not_match_its_rewrite_is_refused(change):
    backend = backend_on("cpu")
    plan = around_defaults(backend, STEM, "space_to_depth", options(fold=1, unroll=0, vectors=1))
    with pytest.raises(PlanError):
        planner.build(backend, STEM, replace(plan, **change))
