"""A span really tuned, stored and served."""

import random

import pytest
from msgspec.structs import replace

from pretune import CrossEntropy, Norm, Pool, Resize, Runtime
from pretune.ops.gemm import cpu
from pretune.schema.conv import Conv
from pretune.schema.merging import merge_ranges
from pretune.schema.plan import NumpyPlan, plan_id
from pretune.schema.problem import describe_problem
from pretune.schema.ranges import FamilyRanges
from pretune.search.contract import SearchOptions
from pretune.search.ranges.sampling import Sampler
from pretune.search.ranges.sizes import cells, searched_size
from pretune.search.ranges.tuning import recheck_ranges
from tests.support import arrays, memory_bound, oracle, records
from tests.support.cases import AVERAGE, DEPTHWISE, MATRICES, MAXIMUM, PLAIN, STEM
from tests.support.programs import need_module
from tests.support.ranges import span, tune_favouring
from tests.support.tuning import keep, profiler_on

IMAGES = (2, 13, 15), (3, 19, 22)
SPANS = [
    span(replace(MATRICES, n=301, trans_b=True, epilogue="bias"), 1, 12),
    span(replace(MATRICES, m=35, trans_a=True), 30, 100),
    span(replace(MATRICES, trans_b=True), (1, 4, 5), (1, 4, 15)),
    span(STEM, *IMAGES),
    span(replace(PLAIN, bias=True, activation="swish"), *IMAGES),
    span(replace(DEPTHWISE, direction="backward_filter"), *IMAGES),
    span(MAXIMUM, *IMAGES),
    span(replace(AVERAGE, direction="backward"), *IMAGES),
]


@pytest.mark.parametrize("device", arrays.DEVICES)
@pytest.mark.parametrize("wanted", SPANS, ids=describe_problem)
def test_random_sizes_of_a_tuned_range_hit_and_are_right(device, wanted):
    tuned = tune_favouring(device, wanted)
    assert any(held.plans for held in tuned.record.ranges) and not FamilyRanges(tuned.record).gaps(wanted.box)
    keep(tuned)
    rt, rng = Runtime(device=device), random.Random(0)
    for sizes in (*wanted.box, *(tuple(map(rng.randint, *wanted.box)) for _ in range(6))):
        problem = wanted.family.at(sizes)
        inputs = oracle.random_inputs(problem)
        oracle.check(problem, inputs, arrays.call(rt, device, problem, inputs))
        assert (rt.plan(problem).source, rt.plan(problem).reason) == ("cache", None)
    assert set(recheck_ranges(tuned, profiler_on(device), lambda step: None).values()) == {None}


def is_split(plan, sizes):
    return plan == NumpyPlan("split_k")


def break_at(monkeypatch, is_broken):
    right = cpu.ALGORITHMS["split_k"]
    monkeypatch.setitem(cpu.ALGORITHMS, "split_k", lambda gemm, a, b: right(gemm, a, b) + is_broken(gemm.m))


@pytest.mark.parametrize(
    "is_broken", [lambda m: m == 20, lambda m: m == 60, lambda m: m % 2], ids=["low", "high", "odd"]
)
def test_a_plan_that_is_wrong_at_an_end_or_at_odd_sizes_holds_no_range(monkeypatch, is_broken):
    break_at(monkeypatch, is_broken)
    record = tune_favouring("cpu", span(records.gemm(), 20, 60), is_split, effort="quick").record
    assert record.plans and NumpyPlan("split_k") not in [ranked.plan for ranked in record.plans]
    assert record.evidence.rejected["wrong"] == 1


def test_verifying_again_finds_a_plan_that_is_now_wrong_between_the_ends(monkeypatch):
    tuned = tune_favouring("cpu", span(records.gemm(), 20, 60), is_split, effort="quick")
    break_at(monkeypatch, lambda m: 20 < m < 60)
    fault = recheck_ranges(tuned, profiler_on("cpu"), lambda step: None)[plan_id(NumpyPlan("split_k"))]
    assert fault.startswith("for gemm f32 m=") and "wrong" in fault


def test_a_wider_span_tunes_only_the_new_sizes_and_a_banned_plan_holds_none():
    first = tune_favouring("cpu", span(records.gemm(), 20, 60), is_split, effort="quick")
    barred = {plan_id(NumpyPlan("split_k")): "banned"}
    gaps = (span(records.gemm(), 61, 99).box,)
    added = tune_favouring("cpu", span(records.gemm(), 20, 99), is_split, effort="quick", gaps=gaps, barred=barred)
    wider = merge_ranges(added, first)
    *new, old = wider.record.ranges
    assert (old,) == first.record.ranges and wider.record.problem == span(records.gemm(), 20, 99)
    assert min(held.low[1] for held in new) == 61 and not any(barred.keys() & held.plans for held in new)


@pytest.mark.parametrize("stride", [1, 2, 4, 5, 8, 16])
def test_a_cell_is_searched_where_the_rows_of_a_strided_result_are_least_aligned(stride):
    audio = Conv(dtype="bf16", input=(8, 1, 16000), weight=(512, 1, 10), stride=stride)
    wanted = span(audio, (8, 16000), (8, 480000))
    for cell in cells(wanted.family, wanted.box, 4, 8):
        sizes = searched_size(wanted.family, cell)
        widths = (wanted.family.at(each).output[-1] for each in cell.variety(64))
        assert cell.holds(sizes) and wanted.family.at(sizes).output[-1] % 2 == max(width % 2 for width in widths)


def test_a_plan_whose_workspace_was_asked_for_is_not_blamed_for_what_comes_next():
    steps, wanted = [], SPANS[0]
    sampler = Sampler(wanted, profiler_on("cpu"), SearchOptions(), steps.append)
    name, *_ = sampler.search(wanted.box.low, wanted.box.high)
    assert not sampler.outgrows_limit(name, wanted.box.high)
    assert [step.candidate for step in steps[-2:]] == [name, None]


@pytest.mark.parametrize("device", arrays.DEVICES)
@pytest.mark.parametrize(
    "wanted",
    [
        span(Norm(dtype="f16", kind="batch", input=(2, 8, 9, 9), weight_dtype="f32"), *IMAGES),
        span(Norm(dtype="bf16", kind="layer", input=(9, 96), direction="backward"), (1,), (300,)),
        span(Resize(dtype="f32", mode="linear", input=(2, 8, 9, 9), scale=2, direction="backward"), *IMAGES),
        span(Pool(dtype="f32", mode="average", input=(2, 8, 9, 9), size=3), *IMAGES),
        span(CrossEntropy(dtype="f32", rows=9, classes=301), (1,), (100,)),
    ],
    ids=describe_problem,
)
def test_a_range_of_a_triton_kernel_runs_from_its_stored_code(device, wanted, monkeypatch):
    need_module("torch")
    keep(tune_favouring(device, wanted, effort="quick"))
    if device != "cpu":
        monkeypatch.delattr("pretune.backends.cuda.compiler.compile_source")
    rt, rng = Runtime(device=device), random.Random(0)
    for sizes in (*wanted.box, *(tuple(map(rng.randint, *wanted.box)) for _ in range(6))):
        problem = wanted.family.at(sizes)
        inputs, choice = memory_bound.random_inputs(problem), rt.plan(problem)
        assert (choice.source, choice.reason) == ("cache", None)
        memory_bound.check(problem, inputs, arrays.launch(device, problem, choice._executable, inputs))
