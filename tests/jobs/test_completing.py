"""Records that were not timed against the workers' PyTorch, or hold unchecked plans, are tuned again, once."""

import json

import pytest
from msgspec.structs import replace

from pretune.cache import misses
from pretune.cache.home import open_home
from pretune.jobs.needs import needs_completing, needs_job, search_effort, sizes_to_tune
from pretune.schema import record as records
from pretune.schema.merging import merge_ranges
from pretune.schema.plan import CudnnPlan, NumpyPlan
from pretune.schema.problem import problem_key
from pretune.schema.record import Baseline, Tuned
from tests.support.fleet import outcome, queue, register, write_workload
from tests.support.programs import need_module
from tests.support.ranges import made_up, resampled, span, tune_favouring
from tests.support.records import BASELINE, gemm, tuned
from tests.support.redis_server import eventually
from tests.support.tuning import keep

LIBRARY = Baseline("library", "", 20.0, 21.0)
NO_CALL = replace(gemm(), epilogue="relu")  # PyTorch has an activation only after a bias
WITH_PYTORCH = {"PRETUNE_BASELINE": "auto"}


def never_checked(made):
    plans = tuple(replace(ranked, contained=None) for ranked in made.record.plans)
    return replace(made, record=replace(made.record, plans=plans))


def against(baseline, family):
    return resampled(family, lambda samples: (replace(each, baseline=baseline) for each in samples))


@pytest.mark.parametrize(
    ("baseline", "completed_by"),
    [
        (None, ["", "2.9.1", "2.11.0+cu130", "2.13.0"]),
        (LIBRARY, ["2.9.1", "2.11.0+cu130", "2.13.0"]),
        (replace(LIBRARY, no_call_in="2.11.0"), ["2.13.0"]),
        (replace(BASELINE, version="2.9.1+cpu"), ["2.11.0+cu130", "2.13.0"]),
        (replace(BASELINE, version="2.13.0a0+git1234"), []),
    ],
)
def test_only_a_later_pytorch_completes_a_record_that_has_a_baseline(baseline, completed_by):
    record = tuned(gemm(), baseline=baseline).record
    assert [each for each in ("", "2.9.1", "2.11.0+cu130", "2.13.0") if needs_completing(record, each)] == completed_by


def test_a_range_is_completed_at_its_own_effort_and_only_where_it_serves():
    old, new = against(LIBRARY, made_up((10, 40), effort="exhaustive")).record, made_up((10, 20), effort="quick").record
    record, wanted = replace(old, ranges=new.ranges + old.ranges), span(gemm(), 10, 30)
    assert sizes_to_tune(wanted, record, "quick", "2.11.0") == [span(gemm(), 21, 30).box]
    assert sizes_to_tune(wanted, record, "quick", "") == []
    efforts = [search_effort(each, record, "quick", "2.11.0") for each in (wanted, span(gemm(), 5, 20))]
    assert efforts == ["exhaustive", "quick"]


def test_submit_goes_by_the_latest_pytorch_of_the_workers_or_of_the_last_one(fleet, jobs):
    fleet.plans.publish_many([tuned(gemm(1), baseline=LIBRARY), tuned(gemm(2))])

    def queued():
        queue(fleet, 1, 2)
        return jobs.cancel(jobs.keys("queued"))

    assert queued() == 1  # no worker has said what it has
    jobs.beat("plain", 60, ready=True)
    assert queued() == 0
    jobs.beat("latest", 60, ready=True, pytorch="2.13.0")
    for worker in ("plain", "latest"):
        jobs.leave(worker, alive=True)
        assert queued() == 2
    jobs.beat("older", 60, ready=True, pytorch="2.9.0")
    assert queued() == 1


def test_misses_of_records_and_ranges_that_need_completing_are_queued(fleet, jobs, cli):
    register(fleet, "cpu")
    jobs.beat("worker", 60, ready=True, pytorch=BASELINE.version)
    family, exact = against(LIBRARY, made_up((10, 40, "split_k"))), [gemm(m) for m in (1, 2, 3)]
    fleet.plans.publish_many([family, *(tuned(each, baseline=LIBRARY) for each in exact)])
    fleet.plans.publish(tuned(NO_CALL, baseline=replace(LIBRARY, no_call_in=BASELINE.version)))
    misses.note(fleet.cache, "cpu", dict.fromkeys([*exact, gemm(20), NO_CALL], 1))
    assert cli("submit", "--misses").out == "cpu: 4 queued, 1 already tuned\n"
    assert {spec.problem for spec in jobs.specs(jobs.keys("queued"))} == {family.record.problem, *exact}
    fleet.plans.publish_many([made_up((10, 40, "split_k")), *map(tuned, exact)], replace=True)
    assert (cli("submit", "--misses").out, misses.count_misses(fleet.cache, "cpu")) == ("cpu: 0 queued\n", 0)


def test_tune_with_pytorch_completes_what_was_timed_against_the_library_once(lab, tmp_path, pretune_home):
    need_module("torch")
    family, plain = against(LIBRARY, made_up((10, 12), effort="quick")), [NumpyPlan("matmul")]
    keep(family, *(tuned(each, plans=plain, baseline=LIBRARY) for each in (gemm(), NO_CALL)))
    problems = [gemm(), NO_CALL, family.record.problem]
    arguments = "tune", write_workload(tmp_path / "w", problems), "--device", "cpu", "--effort", "quick", "--json"

    def states(**env):
        return [json.loads(line)["state"] for line in lab.run(*arguments, **env).output.splitlines() if line[0] == "{"]

    assert [states(), states(**WITH_PYTORCH), states(**WITH_PYTORCH)] == [["cached"] * 3, ["tuned"] * 3, ["cached"] * 3]
    with open_home(pretune_home) as plans:
        exact, no_call, ranged = plans.get_many("cpu", problems)
    assert (exact.baseline.source, exact.evidence.effort) == ("pytorch", "standard")
    assert (no_call.baseline.source, no_call.baseline.no_call_in) == ("library", exact.baseline.version)
    assert {sample.baseline.source for held in ranged.ranges for sample in held.samples} == {"pytorch"}


def test_a_worker_with_no_pytorch_leaves_the_job_to_one_that_has_it_while_there_is_one(fleet, jobs, lab):
    fleet.plans.publish(stored := tuned(gemm(8), baseline=LIBRARY))
    jobs.beat("other", 600, ready=True, pytorch="2.13.0")
    lab.worker()
    queue(fleet, 8)
    key, why = eventually(jobs.setback, 60)
    assert key == problem_key(gemm(8)) and "for a worker with PyTorch 2.13.0" in why
    jobs.leave("other", alive=True)
    assert (outcome(fleet, 8), lab.searches(), queue(fleet, 8).counts) == (stored.record, [], {"tuned": 1})


def test_completing_keeps_a_records_effort_and_workspace_limit(fleet, lab, cli):
    made = tuned(gemm(8), plans=[NumpyPlan("matmul")], baseline=None)
    evidence = replace(made.record.evidence, workspace_limit=1 << 20)
    fleet.plans.publish(replace(made, record=replace(made.record, evidence=evidence)))
    worker = lab.worker()
    assert cli("submit", "--complete", "--wait", "--timeout", 120).out == "cpu: 1 queued\ncpu: 1 tuned, 0 failed\n"
    record = outcome(fleet, 8)
    assert (record.baseline.source, record.evidence.effort) == ("library", "standard")
    assert record.evidence.workspace_limit == 1 << 20 and "quick effort" in worker.output
    assert cli("submit", "--complete").out == "cpu: 0 queued\n"


def test_a_record_with_unchecked_plans_is_queued(fleet, jobs):
    unchecked = never_checked(tuned(gemm(1), plans=["matmul", CudnnPlan(1)]))
    checked = tuple(replace(ranked, contained=False) for ranked in unchecked.record.plans)
    fleet.plans.publish_many([unchecked, Tuned(replace(unchecked.record, problem=gemm(2), plans=checked))])
    assert list(queue(fleet, 1, 2).outcomes.values()) == ["queued", "tuned"]


def test_one_job_checks_every_range_that_shares_an_unchecked_plan(monkeypatch):
    monkeypatch.setattr(records, "may_spread", lambda plan: True)
    earlier, wanted = (
        never_checked(made_up((10, 12, "matmul"), (20, 22, "matmul"), effort="quick")),
        span(gemm(), 11, 11),
    )
    assert needs_job(wanted, earlier.record, "quick", "")
    gaps = tuple(sizes_to_tune(wanted, earlier.record, "quick", ""))
    redone = tune_favouring("cpu", wanted, lambda plan, sizes: True, effort="quick", gaps=gaps)
    redone = merge_ranges(redone, earlier).record
    assert redone.plans and all(ranked.is_faithful for ranked in redone.plans)
    assert not any(needs_job(span(gemm(), low, low + 2), redone, "quick", "") for low in (10, 20))
