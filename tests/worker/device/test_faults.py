"""What goes wrong inside a device process."""

import json
import re
import time
import uuid

import pytest

from pretune.jobs.job import Failure
from pretune.producer.submit import Order, submit
from pretune.schema.gemm import Gemm
from pretune.schema.plan import NumpyPlan, leaves, plan_id
from pretune.schema.problem import problem_key
from pretune.schema.record import Record
from tests.support.faults.sitecustomize import CRASHES_SEARCH, HANGS, HELD, ILLEGAL_ACCESS, RAISES, SEGFAULTS, WRONG
from tests.support.fleet import get, outcome, queue, write_workload
from tests.support.records import gemm
from tests.support.redis_server import eventually


@pytest.mark.parametrize(("m", "reason"), [(SEGFAULTS, "crashed"), (HANGS, "hung")])
def test_a_candidate_that_takes_the_process_down_is_barred_and_the_search_goes_on(fleet, lab, m, reason):
    worker = lab.worker()
    queue(fleet, m)
    record = outcome(fleet, m)
    assert record.evidence.rejected[reason] >= 1
    assert all(NumpyPlan("faulty") not in leaves(ranked.plan) for ranked in record.plans)
    assert len({pid for _, pid in lab.searches(m)}) >= 2
    assert f"barred candidate {plan_id(NumpyPlan('faulty'))}, which {reason}" in worker.output
    assert worker.output.count("serving cpu") == 1


@pytest.mark.gpu
def test_a_candidate_that_makes_an_illegal_access_is_barred(lab, tmp_path, pretune_home):
    problems = [Gemm(dtype="bf16", m=m, n=256, k=512) for m in (ILLEGAL_ACCESS, 128)]
    command = lab.run("tune", write_workload(tmp_path / "w", problems), "--device", 0, "--effort", "quick", "--json")
    [log] = (path.read_text() for path in (pretune_home / "logs").iterdir())
    assert command.returncode == 0, log
    faulty, sound = (json.loads(line) for line in command.output.splitlines() if line.startswith("{"))
    assert faulty["rejected"]["crashed"] == 1
    assert "crashed" not in sound["rejected"]
    assert "illegal" in log.lower()
    assert len({pid for _, pid in lab.searches(ILLEGAL_ACCESS)}) == 2


def test_a_job_that_cannot_be_tuned_fails_with_its_reason_and_the_worker_goes_on(fleet, jobs, lab, cli):
    worker = lab.worker("--json")
    huge = Gemm(dtype="f64", m=1 << 19, n=1 << 19, k=1 << 19)
    submit(fleet, "cpu", [huge], Order("quick"))
    queue(fleet, RAISES, CRASHES_SEARCH, 8)
    assert isinstance(outcome(fleet, 8), Record)

    [too_big] = jobs.states([problem_key(huge)])
    assert too_big.reason == "untunable" and "does not fit in memory" in too_big.detail
    raised = outcome(fleet, RAISES)
    assert raised.summary == "error: ValueError: a bug [bold]in the search"
    assert "Traceback" in raised.detail and "in faulty_tune" in raised.detail
    assert outcome(fleet, CRASHES_SEARCH) == Failure(
        "crashed", "gave up after 3 tries: the device process died (Segmentation fault)"
    )
    assert len(lab.searches(CRASHES_SEARCH)) == 3

    log = [json.loads(line) for line in worker.output.splitlines()]
    assert any(line.get("reason") == "error" and "in faulty_tune" in line["message"] for line in log)
    assert any("Fatal Python error" in line["message"] for line in log)
    assert cli("status", "--json").targets["cpu"]["failed_by_reason"] == {"untunable": 1, "error": 1, "crashed": 1}
    assert "m=105 n=16 k=32: error: ValueError: a bug [bold]in the search" in cli("status").out


def test_a_busy_device_publishes_nothing_and_costs_the_job_nothing(fleet, jobs, lab, cli):
    worker = lab.worker()
    lab.switch("busy")
    queue(fleet, 8)
    eventually(lambda: len(lab.searches(8)) > 3)
    assert (fleet.plans.count("cpu"), jobs.counts().failed) == (0, {})
    assert "waiting: another process is using the device" in worker.output
    assert worker.probe("/ready") == 200
    assert re.search(
        r"m=8 n=16 k=32 was put back by \S+ another process is using the device", " ".join(cli("status").out.split())
    )
    assert cli("status", "--json").targets["cpu"]["setback"]["key"] == problem_key(gemm(8))
    lab.switch("busy", False)
    assert isinstance(outcome(fleet, 8), Record)
    assert cli("status", "--json").targets["cpu"]["setback"] is None


@pytest.mark.parametrize(("setback", "replaced"), [("short", True), ("busy", False)])
def test_a_process_is_replaced_once_if_it_may_itself_hold_the_memory(fleet, lab, setback, replaced):
    lab.worker()
    queue(fleet, 9)
    outcome(fleet, 9)
    lab.switch(setback)
    queue(fleet, 8)
    eventually(lambda: len(lab.searches(8)) > 3)
    [(_, used)], (first, *later) = lab.searches(9), [pid for _, pid in lab.searches(8)]
    assert first == used and len(set(later)) == 1 and (used not in later) == replaced


@pytest.mark.parametrize("sickness", ["sick", "sick_under_load"])
def test_a_failing_device_makes_its_worker_unready_and_fails_no_job(fleet, jobs, lab, sickness):
    worker = lab.worker()
    lab.switch(sickness)
    queue(fleet, 8, 9)
    eventually(lambda: worker.probe("/ready") == 503, 120)
    eventually(lambda: jobs.counts().unready == 1)
    assert json.loads(get(worker.port, "/ready")[1])["cpu"]["state"] == "failing"
    assert worker.probe("/live") == 200
    assert (jobs.counts().queued, jobs.counts().failed) == (2, {})

    lab.switch(sickness, False)
    assert "crashed" not in outcome(fleet, 8).evidence.rejected
    assert isinstance(outcome(fleet, 9), Record)
    eventually(lambda: worker.probe("/ready") == 200)  # the launcher is another process, which hears of it later


def test_two_tunes_take_turns_on_one_gpu(lab, tmp_path):
    gpu = {"FAULTS_UUID": str(uuid.uuid4())}
    lab.switch("hold")
    first = lab.start("tune", write_workload(tmp_path / "a", [gemm(HELD)]), "--device", "cpu", **gpu)
    eventually(lambda: lab.searches(HELD), 120)
    second = lab.start("tune", write_workload(tmp_path / "b", [gemm(8)]), "--device", "cpu", **gpu)
    eventually(lambda: "another pretune worker is timing on this GPU" in second.output, 120)
    time.sleep(0.5)
    assert not lab.searches(8)
    lab.switch("hold", False)
    assert (first.wait(120), second.wait(120)) == (0, 0)
    assert "2 passed" in lab.run("verify", "--device", "cpu").output


def test_verify_finds_plans_that_have_gone_wrong_and_a_ban_holds_through_a_retune(fleet, lab):
    lab.worker()
    queue(fleet, 8, WRONG)
    plans = [plan_id(ranked.plan) for ranked in outcome(fleet, WRONG).plans]
    lab.switch("wrong")
    verify = lab.run("verify", "--device", "cpu", "--json")
    rows = {row["problem"]["m"]: row for row in map(json.loads, verify.output.splitlines())}
    assert (verify.returncode, rows[8]["state"], rows[WRONG]["state"]) == (1, "passed", "failed")
    assert [plan["plan_id"] for plan in rows[WRONG]["plans"] if plan["fault"]] == plans

    lab.switch("wrong", False)
    fleet.plans.ban("cpu", problem_key(gemm(WRONG)), plans)
    assert queue(fleet, WRONG).counts == {"queued": 1}
    record = outcome(fleet, WRONG)
    assert not {plan_id(ranked.plan) for ranked in record.plans} & set(plans)
    assert record.evidence.rejected["banned"] >= 1
