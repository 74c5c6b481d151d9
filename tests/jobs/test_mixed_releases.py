"""The real first release beside today's code: as producer, worker and runtime in turn."""

import json

from pretune.jobs.job import Failure
from pretune.producer.submit import Order, submit
from pretune.schema.problem import problem_key
from pretune.schema.record import Record
from tests.support.fleet import outcome, queue, write_workload
from tests.support.records import gemm, pool
from tests.support.redis_server import eventually


def test_its_commands_leave_a_new_ops_jobs_alone(fleet, jobs, release, tmp_path):
    keys = list(submit(fleet, "cpu", [pool(4), pool(6)], Order()).outcomes)
    jobs.fail("worker", jobs.claim("worker", 60).key, Failure("error", "a bug"), 0)
    release.pretune("submit", write_workload(tmp_path / "w", [gemm(1)]), "--target", "cpu")
    assert json.loads(release.pretune("status", "--json"))["targets"][0]["queued"] == 1
    assert release.pretune("submit", "--retry-failed", "--target", "cpu") == "cpu: 0 queued\n"
    assert release.pretune("cancel", "--all", "--failed") == "cpu: 1 cancelled, 0 still running\n"
    assert jobs.states(keys) == [Failure("error", "a bug"), "queued"]


def test_its_worker_runs_todays_gemms_and_never_meets_a_new_op(fleet, jobs, lab, cli, release):
    held, waiting = submit(fleet, "cpu", [pool(4), pool(6)], Order("quick", priority="urgent")).outcomes
    jobs.claim("silent", 0)
    queue(fleet, 8)
    old = lab.worker(release=release)
    assert isinstance(outcome(fleet, 8), Record)
    eventually(lambda: fleet.queue.zscore("pretune:jobs:cpu:workers", "silent") is None)
    assert jobs.states([held, waiting]) == ["running", "queued"]
    assert "1 jobs wait for a worker of a later release" in cli("status").out

    jobs.beat("today", 60, ready=True)
    assert jobs.claim("today", 60).key == held
    assert problem_key(pool(6)) not in old.output and "dropped" not in old.output
