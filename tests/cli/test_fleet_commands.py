"""submit, status, cancel and target."""

import json
import time

import pytest
from msgspec.structs import replace

from pretune.cache import keys, misses, targets
from pretune.cli.options import parse_size
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import Failure
from pretune.jobs.pools import join_pool
from pretune.monitoring.pages import answer
from pretune.schema.problem import problem_key
from pretune.schema.target import Target, TargetInfo
from pretune.schema.wire import pack
from tests.support.fleet import in_line, queue, register, write_workload
from tests.support.records import H200, H200_UPGRADED, gemm, tuned
from tests.support.redis_server import RedisServer, eventually


@pytest.fixture
def workload(tmp_path):
    return write_workload(tmp_path / "w.jsonl", [gemm(1), gemm(2)])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("submit", "give one of"),
        ("submit demo --misses", "give one of"),
        ("submit demo --follow", "go with --misses"),
        ("submit --misses --follow --wait", "never ends"),
        ("submit --misses --gpu-hours nan", "--gpu-hours"),
        ("submit demo --target h200", "not a target id"),
        ("submit demo --pool a/b", "not a pool name"),
        ("submit demo --effort hard", "exhaustive"),
        ("submit demo --workspace-limit lots", "such as 0, 256MiB"),
        ("submit demo", "PRETUNE_URL"),
        ("submit demo --url http://x", "is not of the form"),
        ("submit demo --timeout 5", "goes with --wait"),
        ("submit demo --wait --timeout nan", "--timeout"),
        ("submit demo --complete", "give one of"),
        ("tune", "one of WORKLOAD"),
        ("status --pool a", "PRETUNE_URL"),
        ("cancel", "--all"),
        ("worker --device first", "--device"),
        ("worker --device cpu --listen 99999", "--listen"),
        ("tune demo --device -1", "--device"),
        ("target --pool a", "--register"),
    ],
)
def test_bad_input_is_named(cli, arguments, words):
    ended = cli(*arguments.split())
    assert (ended.status, ended.out) == (2, "")
    assert words in ended.err


def test_sizes_are_read_as_people_type_them():
    sizes = {"0": 0, "512": 512, "256MiB": 256 << 20, " 1.5 gib": 3 << 29, "64M": 64 << 20, "2MB": 2_000_000}
    assert {text: parse_size(text) for text in sizes} == sizes


@pytest.mark.parametrize("arguments", ["status", "submit demo", "cancel --all"])
def test_an_unreachable_redis_is_status_1(cli, tmp_path, arguments):
    ended = cli(*arguments.split(), "--url", f"unix://{tmp_path}/absent.sock")
    assert ended.status == 1 and "cannot reach Redis at unix://" in ended.err


def test_a_bad_line_queues_nothing(jobs, cli, tmp_path):
    (tmp_path / "w").write_text('{"op":"gemm","dtype":"f32","m":1,"n":1,"k":1}\n{"op":"gemm","dtype":"f32","m":0}\n')
    assert cli("submit", tmp_path / "w", "--target", "cpu").status == 2
    assert jobs.counts().queued == 0


def test_default_submits_pass_over_stale_targets(fleet, cli, workload):
    nobody = cli("submit", workload)
    assert nobody.status == 1 and "pretune worker" in nobody.err
    register(fleet, "cpu", days_ago=6)
    register(fleet, H200, days_ago=8)
    default = cli("submit", workload)
    assert default.out == "cpu: 2 queued\n" and f"{H200} is left out" in default.err
    assert cli("submit", workload, "--target", H200).out == f"{H200}: 2 queued\n"


@pytest.mark.parametrize(("workers_days", "producers_days"), [(-8, 0), (0, 8)])
def test_only_rediss_clock_makes_a_target_stale(fleet, cli, workload, monkeypatch, workers_days, producers_days):
    clock = time.time
    monkeypatch.setattr(time, "time", lambda: clock() + workers_days * 86400)
    targets.register(fleet.cache, TargetInfo(Target.parse("cpu")))
    join_pool(fleet.queue, "small", "cpu", replace=True)
    misses.note(fleet.cache, H200, {gemm(1): 1}, {"misses": 1})
    monkeypatch.setattr(time, "time", lambda: clock() + producers_days * 86400)
    assert json.loads(answer(fleet, "/pools/small").body)["demand"] == 0
    assert cli("submit", workload) == (0, "cpu: 2 queued\n", "")
    rows = cli("status", "--json").targets
    assert (rows["cpu"]["stale"], rows[H200]["misses"]) == (False, 1)


def test_a_wait_that_times_out_says_what_is_pending_and_leaves_it_queued(fleet, jobs, cli, workload):
    ended = cli("submit", workload, "--target", "cpu", "--wait", "--timeout", 0.2, "--json")
    assert (ended.status, ended.targets["cpu"]["pending"], ended.targets["cpu"]["tuned"]) == (1, 2, 0)
    assert "2 jobs have not ended after 0.2 s" in ended.err and jobs.counts().queued == 2


def test_a_pool_stands_for_its_target(fleet, cli, workload):
    for target_id in ("cpu", H200):
        register(fleet, target_id)
    join_pool(fleet.queue, "large", H200, replace=True)
    cli("submit", workload)
    assert cli("cancel", "--all", "--pool", "large").out == f"{H200}: 2 cancelled, 0 still running\n"
    assert list(cli("status", "--pool", "large", "--json").targets) == [H200]
    assert cli("status", "--pool", "small").status == 2


def test_records_with_no_baseline_are_queued_as_misses_by_a_workload_or_all_at_once(fleet, jobs, cli, workload):
    register(fleet, "cpu")
    fleet.plans.publish_many([tuned(gemm(1)), tuned(gemm(2), baseline=None), tuned(gemm(3), baseline=None)])
    misses.note(fleet.cache, "cpu", {gemm(3): 1})
    assert "2 records have no baseline" in cli("status").out
    assert 'pretune_records_without_baseline{target="cpu"} 2.0\n' in answer(fleet, "/metrics").body
    assert cli("submit", "--misses").out == "cpu: 1 queued\n"
    assert cli("submit", workload).out == "cpu: 1 queued, 1 already tuned\n"
    assert cli("submit", "--complete").out == "cpu: 0 queued, 2 already queued\n"
    assert in_line(jobs) == [3, 2]


def test_a_later_releases_miss_is_kept_and_called_newer(fleet, cli):
    register(fleet, "cpu")
    fleet.cache.zadd(keys.misses("cpu"), {pack({"op": "fft", "n": 8}): 5})
    assert "1 misses are newer than this release" in cli("submit", "--misses").err
    assert misses.count_misses(fleet.cache, "cpu") == 1


def test_a_workspace_limit_is_strict_only_if_it_is_given(fleet, jobs, cli, workload):
    cli("submit", workload, "--target", "cpu")
    cli("submit", workload, "--target", H200, "--workspace-limit", "1GiB")
    limits = [store.specs([problem_key(gemm(1))])[0].limit for store in (jobs, fleet.jobs(H200))]
    assert limits == [None, 1 << 30]


@pytest.mark.parametrize("command", ["worker", "target"])
def test_a_bad_baseline_setting_is_named(fleet, cli, monkeypatch, command):
    monkeypatch.setenv("PRETUNE_BASELINE", "torch")
    ended = cli(command, "--device", "cpu")
    assert ended.status == 2 and "PRETUNE_BASELINE: expected auto or library; got 'torch'" in ended.err


def test_from_target_retunes_for_the_same_gpus_other_versions_behind_other_work(fleet, cli, workload):
    for target_id in ("cpu", H200, H200_UPGRADED):
        register(fleet, target_id)
    assert cli("submit", "--from-target", H200).status == 2
    fleet.plans.publish(tuned(gemm(9), H200))
    assert cli("submit", "--from-target", H200).out == f"{H200_UPGRADED}: 1 queued\n"
    cli("submit", workload, "--target", H200_UPGRADED)
    assert in_line(fleet.jobs(H200_UPGRADED)) == [1, 2, 9]


def test_misses_go_most_called_first_within_the_minimum_and_the_budget(fleet, jobs, cli):
    register(fleet, "cpu")
    calls = {replace(gemm(m), n=m): count for m, count in {1: 1, 2: 20, 3: 300, 4: 4, 9: 99}.items()}  # five families
    fleet.plans.publish(tuned([*calls][-1]))
    misses.note(fleet.cache, "cpu", calls)
    first = cli("submit", "--misses", "--min-calls", 2, "--gpu-hours", 11 / 3600)
    assert first.out == "cpu: 2 queued, 1 already tuned, 1 over today's budget\n"
    assert (in_line(jobs), misses.count_misses(fleet.cache, "cpu")) == ([3, 2], 4)
    cli("submit", "--misses")
    assert in_line(jobs) == [3, 2, 4, 1]


def test_the_follower_and_a_watcher_outlast_a_restart(fleet, jobs, lab, redis_server):
    follower, watcher = lab.start("submit", "--misses", "--follow", "--json"), lab.start("status", "--watch", "--json")
    register(fleet, "cpu")
    misses.note(fleet.cache, "cpu", {gemm(1): 1})
    eventually(lambda: '"queued":1' in watcher.output, 60)
    redis_server.stop()
    eventually(lambda: "trying again" in follower.output and "trying again" in watcher.output)
    redis_server.start()
    misses.note(fleet.cache, "cpu", {gemm(2): 1})
    eventually(lambda: '"queued":2' in watcher.output, 60)
    follower.terminate()
    assert follower.wait(30) == 0


def test_status_says_which_versions_differ(fleet, cli):
    fleet.plans.publish(tuned(gemm(1), H200))
    misses.note(fleet.cache, H200_UPGRADED, {gemm(1): 5}, {"misses": 1})
    rows = cli("status", "--json").targets
    assert (rows[H200]["mismatch"], rows[H200_UPGRADED]["misses"]) == (None, 1)
    assert f"{H200} (cuDNN 9.19.0, not 9.20.0)" in cli("status").out
    assert "cuDNN 9.19.0, not 9.20.0" in cli("submit", "--misses").err
    register(fleet, H200_UPGRADED)
    assert cli("status", "--json").targets[H200_UPGRADED]["mismatch"] is None


def test_submit_status_and_metrics_never_scan(fleet, cli, workload):
    register(fleet, "cpu")
    fleet.cache.config_resetstat()
    assert (cli("submit", workload).status, cli("status").status, answer(fleet, "/metrics").status) == (0, 0, 200)
    used = {name.removeprefix("cmdstat_") for name in fleet.cache.info("commandstats")}
    assert "zcard" in used and not used & {"keys", "scan", "hscan", "zscan", "sscan", "hkeys"}


def test_cancel_leaves_running_jobs(fleet, jobs, cli, workload):
    register(fleet, "cpu")
    queue(fleet, 9, 1, 2, 3, 4)
    jobs.fail("worker", jobs.claim("worker", 60).key, Failure("untunable", "no"), 0)
    jobs.claim("worker", 60)
    assert cli("cancel", workload).out == "cpu: 1 cancelled, 1 still running\n"
    assert cli("cancel", "--all", "--json").targets["cpu"]["cancelled"] == 2
    assert jobs.counts().failed == {"untunable": 1}
    cli("cancel", "--failed")
    assert (jobs.counts().failed, jobs.states([problem_key(gemm(1))])) == ({}, ["running"])


def test_waiting_on_a_failed_job_gives_its_reason_and_status_1(fleet, jobs, cli, tmp_path):
    register(fleet, "cpu")
    queue(fleet, 1)
    jobs.fail("worker", jobs.claim("worker", 60).key, Failure("untunable", "no plan\x1b[2J"), 0)
    ended = cli("submit", write_workload(tmp_path / "w", [gemm(1)]), "--wait")
    assert ended.status == 1 and "gemm f32 m=1 n=16 k=32: untunable: no plan\\x1b[2J" in ended.out


def test_forget_clears_jobs_from_a_separate_broker(fleet, cli, tmp_path, monkeypatch):
    with RedisServer(tmp_path) as broker, Fleet(fleet.url, broker.url) as split:
        monkeypatch.setenv("PRETUNE_BROKER_URL", broker.url)
        split.plans.publish(tuned(gemm(1)))
        jobs = split.jobs("cpu")
        queue(split, 8, 9, 10)
        for _ in range(2):
            jobs.fail("worker", jobs.claim("worker", 60).key, Failure("error", "a bug"), 1.0)
        jobs.leave("worker", alive=True)

        assert cli("forget", write_workload(tmp_path / "w", [gemm(8), gemm(10)]), "--yes").status == 0
        assert (jobs.keys("failed"), jobs.keys("queued")) == ([problem_key(gemm(9))], [problem_key(gemm(10))])
        assert cli("forget", "--target", "cpu", "--yes").status == 0
        assert (jobs.counts().queued, jobs.counts().failed, split.queue.keys("pretune:jobs:cpu:job:*")) == (0, {}, [])
