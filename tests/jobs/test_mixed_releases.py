"""The real first release beside today's code: as producer, worker and runtime in turn."""

import json
import subprocess

import pytest

from pretune.cache import misses
from pretune.jobs.job import Failure
from pretune.producer.submit import Order, submit
from pretune.schema.problem import problem_key
from pretune.schema.record import Record
from tests.support.fleet import outcome, queue, write_workload
from tests.support.programs import need_program
from tests.support.records import gemm, pool, tuned
from tests.support.redis_server import eventually

LOOK_UP = """
import numpy as np, pretune
assert not hasattr(pretune, "Pool")
runtime, a, b = pretune.Runtime(), np.ones((8, 32), np.float32), np.ones((32, 16), np.float32)
print(runtime.plan(pretune.Gemm(dtype="f32", m=8, n=16, k=32), "cpu").source, runtime.matmul(a, b).min())
"""


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setenv("PRETUNE_TIMEOUT_MS", "20000")


def test_its_commands_leave_a_new_ops_jobs_records_and_misses_alone(fleet, jobs, release, tmp_path):
    keys = list(submit(fleet, "cpu", [pool(4), pool(6)], Order()).outcomes)
    jobs.fail("worker", jobs.claim("worker", 60).key, Failure("error", "a bug"), 0)
    fleet.plans.publish(stored := tuned(pool(8)))
    misses.note(fleet.cache, "cpu", {pool(10): 3})
    assert release.pretune("submit", "--misses", "--target", "cpu") == "cpu: 0 queued\n"
    release.pretune("submit", write_workload(tmp_path / "w", [gemm(1)]), "--target", "cpu")
    assert json.loads(release.pretune("status", "--json"))["targets"][0]["queued"] == 1
    assert release.pretune("submit", "--retry-failed", "--target", "cpu") == "cpu: 0 queued\n"
    assert release.pretune("cancel", "--all", "--failed") == "cpu: 1 cancelled, 0 still running\n"
    assert jobs.states(keys) == [Failure("error", "a bug"), "queued"]
    assert fleet.plans.get_many("cpu", [pool(8)]) == [stored.record]
    assert misses.most_called(fleet.cache, "cpu") == [(pool(10), 3)]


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


def test_its_job_runs_on_todays_worker_and_its_runtime_serves_the_signed_record(fleet, lab, release, tmp_path):
    key = tmp_path / "key.pem"
    subprocess.run([need_program("openssl"), "genpkey", "-algorithm", "ed25519", "-out", key], check=True)
    lab.worker(PRETUNE_SIGNING_KEY_FILE=str(key))
    submit(fleet, "cpu", [pool()], Order("quick"))
    waited = release.pretune("submit", write_workload(tmp_path / "w", [gemm(8)]), "--effort", "quick", "--wait")
    assert waited == "cpu: 1 queued\ncpu: 1 tuned, 0 failed\n"
    assert outcome(fleet, 8).baseline and b"signature" in fleet.plans.read("cpu", [problem_key(gemm(8))])[0]
    assert release.python("-c", LOOK_UP) == "cache 32.0\n"
    release.pretune("export", "-o", tmp_path / "plans")
    assert release.python("-c", LOOK_UP, PRETUNE_URL="", PRETUNE_SNAPSHOT=str(tmp_path / "plans")) == "cache 32.0\n"
    assert isinstance(fleet.plans.get_many("cpu", [pool()])[0], Record)


def test_tune_completes_its_home_without_the_workload(lab, cli, release, tmp_path):
    release.pretune("tune", write_workload(tmp_path / "w", [gemm(8)]), "--device", "cpu", "--effort", "quick")
    assert "pretune tune --complete" in cli("status").out
    assert "1 tuned, 0 already tuned" in lab.run("tune", "--complete", "--device", "cpu").output
    row = cli("status", "--json").targets["cpu"]
    assert (row["tuned"], row["without_baseline"]) == (1, 0)
