"""Whole searches, and their plans replayed by a runtime."""

import pytest
from msgspec.structs import replace

from pretune import Runtime
from pretune.ops.gemm import cpu
from pretune.schema import wire
from pretune.schema.conv import Conv
from pretune.schema.gemm import Gemm
from pretune.schema.plan import Composite, NumpyPlan, plan_id
from pretune.schema.problem import describe_problem
from pretune.schema.record import Record
from pretune.search.contract import Untunable
from pretune.search.measure.ceilings import target_info
from pretune.search.tuning import recheck
from tests.support import arrays, oracle
from tests.support.cases import EVERY_KIND, MATRICES, PLAIN, STEM
from tests.support.tuning import keep, profiler_on, search


@pytest.fixture
def slow_gemms(slowed, monkeypatch):
    monkeypatch.setattr(cpu, "ALGORITHMS", {name: slowed(each) for name, each in cpu.ALGORITHMS.items()})
    return cpu.ALGORITHMS


@pytest.mark.parametrize("device", arrays.DEVICES)
@pytest.mark.parametrize("problem", EVERY_KIND, ids=describe_problem)
def test_heuristic_and_tuned_plans_are_right(device, problem):
    inputs, untuned = oracle.random_inputs(problem), Runtime(device=device)
    oracle.check(problem, inputs, arrays.call(untuned, device, problem, inputs))
    assert untuned.plan(problem).source == "heuristic"

    tuned = search(device, problem)
    assert wire.unpack(wire.pack(tuned.record), Record, "record") == tuned.record
    assert not tuned.record.evidence.rejected.keys() & {"unwritten", "out_of_bounds", "input_changed"}
    keep(tuned)
    runtime = Runtime(device=device)
    oracle.check(problem, inputs, arrays.call(runtime, device, problem, inputs))
    assert not runtime.plan(problem).failures, runtime.plan(problem).failures
    assert (runtime.plan(problem).source, runtime.plan(problem).plan) == ("cache", tuned.record.best.plan)
    assert runtime.stats()["misses"] == runtime.stats()["fallbacks"] == 0


def test_a_faster_plan_wins(slow_gemms):
    slow_gemms["quick"] = lambda problem, a, b: a @ b
    record = search("cpu", MATRICES, effort="quick").record
    assert (record.best.plan, record.heuristic) == (NumpyPlan("quick"), NumpyPlan("matmul"))
    assert record.evidence.tried == 4


def test_a_fast_wrong_plan_loses(slow_gemms):
    slow_gemms["sloppy"] = lambda problem, a, b: a[..., 1:] @ b[:, 1:]
    record = search("cpu", MATRICES, effort="quick").record
    assert NumpyPlan("sloppy") not in [ranked.plan for ranked in record.plans]
    assert record.evidence.rejected == {"wrong": 1}


def test_a_wrong_heuristic_is_not_stored_as_a_plan(slow_gemms):
    slow_gemms["matmul"] = lambda problem, a, b: 2 * (a @ b)
    record = search("cpu", MATRICES, effort="quick").record
    assert record.heuristic == NumpyPlan("matmul")
    assert record.heuristic not in [ranked.plan for ranked in record.plans]


def test_a_rewrite_wins_where_it_is_faster(slowed, monkeypatch):
    hates_ragged_rows = slowed(cpu.ALGORITHMS["matmul"], 0.02, lambda problem: problem.n % 8)
    monkeypatch.setattr(cpu, "ALGORITHMS", {"matmul": hates_ragged_rows})
    monkeypatch.setattr(profiler_on("cpu"), "time_scale", 1.0)
    ragged = replace(MATRICES, n=35)
    record = search("cpu", ragged).record
    assert (record.best.plan.rewrite, record.best.workspace_bytes > 0) == ("pad", True)
    assert record.plans[-1].workspace_bytes == 0
    assert search("cpu", ragged, workspace_limit=0).record.best.plan == NumpyPlan("matmul")
    assert search("cpu", ragged, effort="quick").record.best.plan == NumpyPlan("matmul")


def test_barred_plans_never_run_and_each_candidate_is_announced():
    barred, steps = plan_id(NumpyPlan("matmul")), []
    record = search("cpu", MATRICES, steps.append, effort="quick", barred={barred: "crashed"}).record
    assert record.evidence.rejected == {"crashed": 1}
    assert {step.candidate for step in steps} == {None, plan_id(NumpyPlan("transposed")), plan_id(NumpyPlan("split_k"))}


def test_a_problem_that_no_plan_runs_says_why(monkeypatch):
    monkeypatch.setattr(cpu, "ALGORITHMS", {"zeros": lambda problem, a, b: 0 * (a @ b)})
    with pytest.raises(Untunable, match=r"no plan runs it.*wrong: d is off"):
        search("cpu", MATRICES)


@pytest.mark.parametrize("device", arrays.DEVICES)
def test_a_problem_that_does_not_fit_says_so(device):
    with pytest.raises(Untunable, match="does not fit in memory"):
        search(device, Gemm(dtype="f64", m=1 << 19, n=1 << 19, k=1 << 19))


@pytest.mark.parametrize("device", arrays.DEVICES)
@pytest.mark.parametrize("problem", [STEM, replace(MATRICES, n=35)], ids=describe_problem)
def test_exhaustive_tries_more_and_its_plans_pass_a_recheck(device, problem):
    quick, tuned = (search(device, problem, effort=effort) for effort in ("quick", "exhaustive"))
    assert tuned.record.evidence.tried > quick.record.evidence.tried
    assert recheck(tuned, profiler_on(device), lambda step: None) == {plan_id(r.plan): None for r in tuned.record.plans}


def test_a_recheck_finds_a_plan_gone_wrong(monkeypatch):
    tuned = search("cpu", MATRICES, effort="quick")
    monkeypatch.setitem(cpu.ALGORITHMS, tuned.record.best.plan.algorithm, lambda problem, a, b: -(a @ b))
    assert recheck(tuned, profiler_on("cpu"), lambda step: None)[plan_id(tuned.record.best.plan)].startswith("wrong")


@pytest.mark.parametrize("device", arrays.DEVICES)
def test_ceilings_are_measured(device):
    info = target_info(profiler_on(device))
    assert info.ceilings.bandwidth_gbs > 0
    assert all(info.ceilings.tflops[dtype] > 0 for dtype in ("f16", "bf16", "tf32", "f32", "f64"))
    assert (info.device_properties is None) == (device == "cpu")


@pytest.mark.gpu
def test_compiled_plans_are_loaded_without_compiling(monkeypatch):
    from pretune.backends.cuda import compiler
    from pretune.ops import planner
    from pretune.ops.conv.cudnn import graph as conv_graph
    from pretune.ops.table import open_backend
    from pretune.search.space import Space

    problem, profiler = replace(PLAIN, bias=True, activation="swish"), profiler_on(0)
    space = Space(profiler.backend, 1 << 30)
    plans = [space.listed(problem)[0], next(space.rewritten(problem))]
    built = [planner.build(profiler.backend, problem, plan) for plan in plans]
    assert [(each.compiled, each.library_compiled) for each in built] == [(True, True), (True, False)]
    attachments = [planner.pack_code(each) for each in built]

    monkeypatch.setattr(compiler, "compile_source", None)
    inputs, fresh = oracle.random_inputs(problem), open_backend(0)
    for plan, attachment in zip(plans, attachments, strict=True):
        with monkeypatch.context() as patch:
            if not isinstance(plan, Composite):
                patch.setattr(conv_graph, "operation_graph", None)
            loaded = planner.build(fresh, problem, plan, planner.unpack_code(attachment))
        oracle.check(problem, inputs, arrays.launch(0, problem, loaded, inputs))


@pytest.mark.gpu
def test_a_convolution_past_two_to_the_31_elements():
    from pretune.ops import planner
    from pretune.search.measure.arena import Arena
    from pretune.search.space import Space
    from pretune.search.verify import Verifier

    huge = Conv(dtype="bf16", input=(33, 64, 1024, 1024), weight=(8, 64, 1, 3), layout="channels_last")
    profiler = profiler_on(0)
    split = next(plan for plan in Space(profiler.backend, 1 << 30).rewritten(huge) if plan.rewrite == "split_batch")
    with Arena(profiler, huge) as arena:
        assert Verifier(arena, list).verify("split", planner.build(profiler.backend, huge, split)).repeatable


def test_a_plan_that_spreads_an_infinity_is_rejected_however_fast(slowed, monkeypatch):
    def through_zeros(problem, a, b):
        return a @ b + 0 * a.sum()

    monkeypatch.setattr(cpu, "ALGORITHMS", {"right": slowed(cpu.ALGORITHMS["matmul"]), "spreading": through_zeros})
    record = search("cpu", MATRICES, effort="quick").record
    assert record.evidence.rejected == {"spreads": 1}
    assert [(ranked.plan, ranked.contained) for ranked in record.plans] == [(NumpyPlan("right"), True)]
