"""The guesses by which jobs are ordered and a budget is filled."""

import pytest
from msgspec.structs import replace

from pretune.cache.reading import ABSENT
from pretune.jobs.needs import search_effort
from pretune.producer.estimate import Estimator
from pretune.schema.conv import Conv
from pretune.schema.gemm import Gemm
from pretune.schema.problem import parse_problem, problem_fields
from pretune.schema.target import Ceilings
from pretune.workloads import read_workloads
from tests.support.manual import ROOT
from tests.support.records import BASELINE, H200, gemm, pool, tuned

HEAD = Gemm(dtype="bf16", m=1024, n=50257, k=768, trans_b=True)
STEM = Conv(dtype="bf16", input=(64, 3, 224, 224), weight=(64, 3, 7, 7), stride=2, padding=3, layout="channels_last")


def estimate(problem, calls=1, effort="standard", stored=ABSENT, **known):
    return Estimator(H200, **known).estimate(problem, calls, effort, stored)


def took(problem, seconds, effort="standard"):
    record = tuned(problem, H200, effort=effort).record
    return replace(record, evidence=replace(record.evidence, seconds=seconds))


@pytest.mark.parametrize(("suite", "measured_s"), [("everyday", 140), ("awkward", 20), ("fused", 50), ("large", 120)])
def test_a_suites_estimate_is_near_its_time_on_an_h200(suite, measured_s):
    problems = read_workloads([str(ROOT / f"benchmarks/suites/{suite}.jsonl")]).problems
    assert sum(estimate(problem).tuning_s for problem in problems) == pytest.approx(measured_s, rel=0.25)


@pytest.mark.parametrize(
    ("awkward", "larger"),
    [
        (HEAD, replace(HEAD, m=8192, n=50304)),
        (replace(HEAD, n=1024, alignment=2), replace(HEAD, n=8192)),
        (Gemm(dtype="bf16", m=1, n=512, k=512, batch=64, stride_b=0), Gemm(dtype="bf16", m=1, n=512, k=512, batch=256)),
        (STEM, replace(STEM, input=(64, 64, 224, 224), weight=(64, 64, 7, 7))),
    ],
)
def test_a_problem_that_libraries_run_badly_goes_before_a_larger_one_that_they_run_well(awkward, larger):
    assert awkward.flops < larger.flops and estimate(awkward).worth > estimate(larger).worth
    assert estimate(awkward).worth < estimate(larger, calls=1000).worth


def test_a_targets_own_times_are_preferred_for_their_op_and_effort():
    history = [took(gemm(1), 7), took(gemm(2), 9), took(gemm(3), 0.1, "quick"), took(gemm(4), 0, "exhaustive")]
    efforts = {"standard": 8, "quick": 0.1, "exhaustive": estimate(gemm(), effort="exhaustive").tuning_s}
    for effort, seconds in efforts.items():
        assert estimate(gemm(), effort=effort, history=history).tuning_s == pytest.approx(seconds, rel=0.01)
    assert estimate(pool(), history=history).tuning_s == pytest.approx(8, rel=0.01)
    assert estimate(pool(), history=[*history, took(pool(4), 1)]).tuning_s == pytest.approx(1, rel=0.01)


def test_a_slower_gpu_has_more_to_save_and_takes_longer():
    slow = estimate(HEAD, ceilings=Ceilings(420, {"bf16": 80}))
    assert slow.saving_us == pytest.approx(10 * estimate(HEAD).saving_us, rel=0.01)
    assert slow.tuning_s > estimate(HEAD).tuning_s


def test_a_record_tells_how_far_from_the_roofline_its_problem_still_is():
    slow = replace(BASELINE, time_us=900.0, flushed_us=900.0)
    near, far = (tuned(HEAD, H200, time_us=us, baseline=slow, effort="quick").record for us in (100.0, 800.0))
    assert estimate(HEAD, stored=far).saving_us > 10 * estimate(HEAD, stored=near).saving_us


def test_completing_a_record_is_a_quick_job():
    incomplete = tuned(gemm(), H200, baseline=None).record
    assert search_effort(gemm(), incomplete, "standard", "") == "quick"


def test_a_wider_range_takes_longer():
    narrow, wide = (parse_problem(problem_fields(HEAD) | {"m": {"between": [low, 8192]}}) for low in (4096, 2))
    assert estimate(HEAD).tuning_s < estimate(narrow).tuning_s < estimate(wide).tuning_s
