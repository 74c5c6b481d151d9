"""Which plan is worth running in place of the baseline, on invented timings."""

import pytest
from msgspec.structs import replace

from pretune.schema.plan import Composite, CudnnPlan
from pretune.schema.record import Baseline, Policy, Ranked
from pretune.schema.serving import serving
from tests.support import records

MIB = 1 << 20


def plan(time_us, mib=0, kind=None, **fields):
    ranked = Ranked(kind or CudnnPlan(int(time_us)), time_us, time_us, mib * MIB, True, True, True, contained=True)
    return replace(ranked, **fields)


def record(*plans, time_us=100.0, **fields):
    baseline = Baseline("pytorch", "2.11.0", time_us, time_us, **fields)
    return replace(
        records.tuned(records.gemm()).record,
        plans=plans,
        baseline=baseline,
        heuristic_us=28e3,
        heuristic_flushed_us=28e3,
    )


@pytest.mark.parametrize(
    ("stored", "speedup"),
    [
        (record(plan(50)), 2.0),
        (record(plan(99)), 1.0),
        (record(plan(120)), 1.0),
        (record(plan(3.1), time_us=3.3), 1.0),  # 6%, and too few microseconds
        (record(plan(95), noise_us=3), 1.0),
        (record(plan(50, flushed_us=110)), 1.0),
    ],
)
def test_a_plan_is_served_only_for_a_clear_lead(stored, speedup):
    served = serving(stored)
    assert (served.speedup, served.plan is not None) == (speedup, speedup > 1)


def test_saving_a_compilation_is_enough_at_no_loss():
    assert serving(record(plan(100, compiled=True, attachment="a"), compiled=True)).plan
    assert not serving(record(plan(100, compiled=True), compiled=True)).plan
    assert not serving(record(plan(103), compiled=True)).plan


def test_a_wrong_baseline_gives_way_to_a_slower_plan():
    assert serving(record(plan(300), wrong=True)).time_us == 300


def test_by_default_a_plan_may_take_what_the_baseline_takes_and_a_set_limit_holds():
    fast, lean = plan(50, 800), plan(80)
    assert serving(record(fast, lean, memory_bytes=800 * MIB))[1:3] == (fast, None)
    assert serving(record(fast, lean, memory_bytes=799 * MIB))[1:3] == (lean, fast)
    assert serving(record(fast, lean, memory_bytes=800 * MIB), Policy(256 * MIB))[1:3] == (lean, fast)
    assert serving(record(plan(79.5, 800), lean)).held_back is None


def test_a_record_with_no_baseline_claims_nothing_over_a_library_plan_that_pytorch_could_run():
    rewritten = plan(3000, 200, Composite("layout", (), ()))
    old = replace(record(plan(1500, 800), rewritten), baseline=None)
    assert (serving(old).plan, serving(old).speedup) == (None, 1.0)
    assert serving(replace(old, plans=(rewritten,))).plan == rewritten
