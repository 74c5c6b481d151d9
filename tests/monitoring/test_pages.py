"""The metrics, and each pool's demand."""

import json
import re
import subprocess

import pytest

from pretune.cache import misses
from pretune.jobs.job import Failure
from pretune.jobs.pools import join_pool
from pretune.monitoring.pages import answer
from tests.support.fleet import get, queue, register, write_workload
from tests.support.programs import need_program
from tests.support.records import gemm, tuned
from tests.support.redis_server import eventually, free_port


def test_a_pool_starts_from_an_empty_redis_and_no_worker(fleet, jobs, lab, tmp_path):
    workload = write_workload(tmp_path / "w.jsonl", [gemm(1), gemm(2)])
    port = free_port()
    server = lab.start("metrics", "--listen", port, "--json")
    producer = lab.start("submit", workload, "--pool", "small", "--wait-for-target", 120)

    def demand():
        return json.loads(get(port, "/pools/small")[1])["demand"]

    eventually(lambda: get(port, "/live")[0] == 200, 60)
    assert demand() == 1
    assert lab.run("target", "--device", "cpu", "--register", "--pool", "small").output.endswith("\ncpu\n")
    assert producer.wait(60) == 0
    assert fleet.plans.targets()[0].info.ceilings
    claim = jobs.claim("worker", 60)
    assert demand() == 2
    jobs.finish("worker", claim, None, 0)
    jobs.cancel(jobs.keys("queued"))
    assert demand() == 0
    jobs.leave("worker", alive=True)
    register(fleet, "cpu", days_ago=4)
    assert demand() == 1
    server.terminate()
    assert server.wait(30) == 0
    assert json.loads(server.output)["level"] == "info"


@pytest.fixture
def metrics(fleet, jobs):
    register(fleet, "cpu")
    queue(fleet, 1, 2, 3, 4, 5)
    for time_us, seconds in ((10, 0.7), (2.5, 3)):
        jobs.finish("worker", jobs.claim("worker", 60), tuned(gemm(1), time_us=time_us).record, seconds)
    jobs.fail("worker", jobs.claim("worker", 60).key, Failure("error", 'a "quoted" detail'), 0)
    misses.note(fleet.cache, "cpu", {}, {"hits": 3, "misses": 1, "made_up": 1})
    return answer(fleet, "/metrics").body


def test_metrics_hold_the_fleets_figures(metrics):
    lines = (re.sub(',?target="cpu"', "", line) for line in metrics.splitlines() if line[0] != "#")
    samples = dict(line.split() for line in lines)
    expected = {
        "jobs_queued{}": 2,
        "workers{}": 1,
        'job_failures_total{reason="error"}': 1,
        'job_duration_seconds_bucket{le="0.5"}': 0,
        'job_duration_seconds_bucket{le="2"}': 1,
        'job_duration_seconds_bucket{le="+Inf"}': 2,
        "job_duration_seconds_sum{}": 3.7,
        "speedup_ratio{}": 4,
        "runtime_hit_ratio{}": 0.75,
    }
    assert {name: float(samples[f"pretune_{name}"]) for name in expected} == pytest.approx(expected)
    assert "made_up" not in metrics and "quoted" not in metrics


def test_promtool_accepts_the_metrics(metrics):
    subprocess.run([need_program("promtool"), "check", "metrics"], input=metrics, text=True, check=True)


def test_an_outage_is_not_reported_as_no_demand(fleet, redis_server):
    join_pool(fleet.queue, "small", "cpu", replace=True)
    redis_server.stop()
    assert answer(fleet, "/pools/small").status == 503
    assert "pretune_redis_up 0" in answer(fleet, "/metrics").body
