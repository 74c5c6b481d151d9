"""Plans are judged against what the program would have run."""

from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from pretune.ops.gemm import cpu
from pretune.schema.conv import Conv
from pretune.schema.plan import NumpyPlan
from pretune.schema.record import DEFAULT_WORKSPACE_LIMIT
from pretune.schema.serving import serving
from pretune.search.baseline import pytorch_runner
from pretune.search.contract import SearchOptions
from pretune.search.measure.arena import Arena
from pretune.search.measure.devices import open_profiler
from pretune.search.screen import Screen
from pretune.search.verify import Verifier
from tests.support.arrays import DEVICES
from tests.support.cases import AVERAGE, CONVS, EVERY_KIND, MATRICES, PLAIN, POOLS
from tests.support.programs import need_module
from tests.support.tuning import profiler_on, search

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's own, about its CPU kernels


@pytest.fixture
def with_pytorch(monkeypatch):
    version = str(need_module("torch").__version__)

    def on(device):
        monkeypatch.setattr(profiler_on(device), "pytorch", version)
        return version

    return on


def is_misplaced(device, problem):
    """On a GPU, PyTorch 2.11 misplaces a padded average's gradient if the channels are last."""
    return device != "cpu" and problem == replace(AVERAGE, direction="backward")


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_pytorchs_call_computes_the_problem(device, with_pytorch):
    with_pytorch(device)
    called = set()
    for problem in EVERY_KIND:
        with Arena(profiler_on(device), problem) as arena, ExitStack() as stack:
            screen = Screen(arena, SearchOptions(), lambda step: None)
            if runner := pytorch_runner(screen, stack):
                verifier = Verifier(arena, list)
                arena.lay_out(strict=False)
                assert verifier.is_roughly_right(runner.launch_into_arena) or is_misplaced(device, problem), problem
                called.add(problem)
    even = (each for each in CONVS + POOLS if all(before == after for before, after in each.padding))
    usual = {each for each in even if not each.sm_count and each.alignment == 16}
    assert {MATRICES, replace(MATRICES, dtype="f16", epilogue="relu_bias"), *usual} - called == set()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("problem", [MATRICES, PLAIN, AVERAGE], ids=lambda problem: problem.op)
def test_the_record_says_what_its_baseline_is(device, problem, with_pytorch):
    without = search(device, problem, effort="quick").record
    assert (without.baseline.source, without.baseline.time_us) == ("library", without.heuristic_us)
    version = with_pytorch(device)
    baseline = search(device, problem, effort="quick").record.baseline
    assert (baseline.source, baseline.version, baseline.wrong) == ("pytorch", version, False)


def test_the_setting_keeps_pytorch_out(monkeypatch):
    assert open_profiler("cpu").pytorch is None
    monkeypatch.delenv("PRETUNE_BASELINE")
    assert open_profiler("cpu").pytorch == need_module("torch").__version__


def test_a_plan_that_beats_only_the_heuristic_is_not_served(with_pytorch, slowed, monkeypatch):
    plain = cpu.ALGORITHMS["matmul"]
    monkeypatch.setattr(cpu, "ALGORITHMS", {"matmul": slowed(plain, 0.015), "better": slowed(plain)})
    problem = replace(MATRICES, dtype="f32")
    assert serving(search("cpu", problem, effort="quick").record).plan.plan == NumpyPlan("better")
    with_pytorch("cpu")
    record = search("cpu", problem, effort="quick").record
    assert (record.best.plan, serving(record).plan, serving(record).speedup) == (NumpyPlan("better"), None, 1)


def test_a_wrong_heuristic_is_no_baseline(slowed, monkeypatch):
    monkeypatch.setattr(
        cpu, "ALGORITHMS", {"wrong": lambda problem, a, b: -a @ b, "right": slowed(cpu.ALGORITHMS["matmul"])}
    )
    record = search("cpu", MATRICES, effort="quick").record
    assert record.baseline.wrong and serving(record).plan.plan == NumpyPlan("right")


def test_nor_is_a_wrong_call_of_pytorchs(with_pytorch, monkeypatch):
    with_pytorch("cpu")
    from pretune.ops.gemm import baseline

    monkeypatch.setattr(baseline, "calls", lambda problem, tensors: [lambda: tensors["d"].zero_()])
    record = search("cpu", MATRICES, effort="quick").record
    assert (record.baseline.source, record.baseline.wrong) == ("pytorch", True) and serving(record).plan


def test_under_a_set_limit_the_baseline_still_has_none():
    problem = replace(PLAIN, accumulate=True)
    record = search("cpu", problem, effort="quick", workspace_limit=problem.result.nbytes // 2).record
    assert record.baseline.memory_bytes >= problem.result.nbytes
    assert max(ranked.workspace_bytes for ranked in record.plans) <= problem.result.nbytes // 2


def test_completing_a_record_keeps_its_plans_and_its_effort(slowed, monkeypatch):
    hates_ragged_rows = slowed(cpu.ALGORITHMS["matmul"], 0.02, lambda problem: problem.n % 8)
    monkeypatch.setattr(cpu, "ALGORITHMS", {"matmul": hates_ragged_rows})
    monkeypatch.setattr(profiler_on("cpu"), "time_scale", 1.0)
    ragged = replace(MATRICES, n=35)
    found = search("cpu", ragged)
    old = replace(found, record=replace(found.record, baseline=None))
    record = search("cpu", ragged, effort="quick", earlier=old).record
    assert (record.best.plan.rewrite, record.evidence.effort, record.baseline.source) == ("pad", "standard", "library")


@pytest.mark.gpu
def test_the_baselines_memory_is_measured_and_a_miss_runs_the_same_plan(with_pytorch):
    with_pytorch(0)
    decoder = Conv(
        dtype="bf16", direction="backward_data", input=(1, 64, 128, 128, 128), weight=(32, 64, 3, 3, 3), padding=1
    )
    record = search(0, decoder, effort="quick").record
    heuristic = next(ranked for ranked in record.plans if ranked.plan == record.heuristic)
    assert DEFAULT_WORKSPACE_LIMIT < heuristic.workspace_bytes <= record.baseline.memory_bytes
