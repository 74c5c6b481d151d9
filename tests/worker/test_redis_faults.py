"""Redis that restarts, stands still, fills up or holds rubbish; and producers that die or race."""

import base64
import json
import time
from pathlib import Path

import msgspec

from pretune.jobs.app import TASK
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import Wake, queue_name
from pretune.schema.problem import problem_key
from pretune.schema.record import Record
from pretune.schema.wire import pack
from tests.support.faults.sitecustomize import HELD
from tests.support.fleet import descendants, outcome, queue, write_workload
from tests.support.records import gemm
from tests.support.redis_server import RedisServer, eventually

MESSAGES = "pretune:celery:wake:cpu"
NEWER = msgspec.msgpack.encode([2, "anything"])


def start_held_job(fleet, lab):
    lab.switch("hold")
    queue(fleet, HELD, 8)
    eventually(lambda: lab.searches(HELD))


def test_a_result_waits_out_a_restart(fleet, lab, redis_server, tmp_path):
    worker = lab.worker()
    start_held_job(fleet, lab)
    waiter = lab.start("submit", write_workload(tmp_path / "w", [gemm(HELD), gemm(8)]), "--effort", "quick", "--wait")
    eventually(lambda: "2 already queued" in waiter.output, 60)
    redis_server.stop()
    lab.switch("hold", False)
    eventually(lambda: lab.searches(HELD, "end"))
    eventually(lambda: worker.probe("/ready") == 503)
    assert worker.probe("/live") == 200
    redis_server.start()
    assert waiter.wait(120) == 0
    assert [m for m, _ in lab.searches()] == [HELD, 8]


def test_workers_carry_on_after_a_pause_that_outlasts_their_leases(fleet, lab, redis_server):
    workers = lab.workers(2)
    start_held_job(fleet, lab)
    with redis_server.paused():
        lab.switch("hold", False)
        time.sleep(8)
    assert isinstance(outcome(fleet, HELD), Record)
    queue(fleet, 9)
    assert isinstance(outcome(fleet, 9), Record)
    assert [worker.output.count("serving cpu") for worker in workers] == [1, 1]


def test_a_full_redis_refuses_new_jobs_and_loses_none(fleet, jobs, lab, cli, tmp_path):
    worker = lab.worker()
    start_held_job(fleet, lab)
    fleet.cache.config_set("maxmemory", 1)
    refused = cli("submit", write_workload(tmp_path / "w", [gemm(9)]))
    assert refused.status == 1 and "maxmemory" in refused.err
    lab.switch("hold", False)
    eventually(lambda: "offline" in worker.output)
    time.sleep(5)
    state = cli("status", "--json").targets["cpu"]
    assert (state["workers"], state["queued"], state["running"], state["failed"]) == (1, 1, 1, 0)
    fleet.cache.config_set("maxmemory", 0)
    assert isinstance(outcome(fleet, 8), Record)
    assert [m for m, _ in lab.searches()] == [HELD, 8]


def test_lost_messages_need_no_help_and_lost_data_needs_only_a_resubmit(fleet, lab, cli, redis_server, tmp_path):
    lab.worker()
    start_held_job(fleet, lab)
    assert fleet.queue.delete(MESSAGES)
    lab.switch("hold", False)
    assert isinstance(outcome(fleet, 8), Record)

    redis_server.restart(lose_data=True)
    again = cli("submit", write_workload(tmp_path / "w", [gemm(8)]), "--wait", "--wait-for-target", 60)
    assert (again.status, again.out) == (0, "cpu: 1 queued\ncpu: 1 tuned, 0 failed\n")
    assert fleet.plans.targets()[0].info.ceilings


def test_a_producer_killed_in_mid_submit_leaves_whole_jobs(fleet, jobs, lab, cli, tmp_path):
    workload = write_workload(tmp_path / "w", map(gemm, range(1, 20_001)))
    producer = lab.start("submit", workload, "--target", "cpu")
    eventually(lambda: jobs.counts().queued, 60)
    producer.kill()
    producer.wait()
    assert jobs.counts().queued < 20_000
    again = cli("submit", workload, "--target", "cpu", "--json").targets["cpu"]
    assert again["queued"] + again["already_queued"] == jobs.counts().queued == 20_000
    assert all(jobs.specs(jobs.keys("queued")))


def test_two_producers_get_each_problem_tuned_once(fleet, lab, tmp_path):
    lab.workers(2, lease=45)
    workload = write_workload(tmp_path / "w", map(gemm, range(1, 21)))
    producers = [lab.start("submit", workload, "--effort", "quick", "--wait") for _ in range(2)]
    assert [producer.wait(120) for producer in producers] == [0, 0]
    assert sorted(m for m, _ in lab.searches()) == list(range(1, 21))
    assert len({pid for _, pid in lab.searches()}) == 2


def test_bad_messages_jobs_and_records_stop_no_worker(fleet, jobs, lab):
    fleet.wake("cpu")
    sound = json.loads(fleet.queue.rpop(MESSAGES))

    def message(body, **changes):
        return json.dumps(sound | {"body": base64.b64encode(body).decode()} | changes)

    wake, encode = pack(Wake("cpu")), msgspec.msgpack.encode
    rubbish = [
        b"\xff\x00 not JSON",
        "[]",
        "{}",
        "[" * 100_000,
        json.dumps(sound | {"properties": 7}),
        json.dumps(sound | {"headers": None}),
        json.dumps(sound | {"headers": sound["headers"] | {"eta": "never", "id": []}}),
        json.dumps(sound | {"headers": sound["headers"] | {"task": "celery.chord"}}),
        message(b"\xc1"),
        message(encode(7)),
        message(encode([[], {}, {}])),
        message(encode([[wake], {"more": 1}, {}])),
        message(encode([[wake], {}, {"callbacks": [{"task": "celery.map"}]}])),
        message(encode([[wake[:-1]], {}, {}])),
        message(encode([[NEWER], {}, {}])),
        message(encode([[b"x" * (5 << 20)], {}, {}])),
        message(b"[[], {}, {}]", **{"content-type": "application/json"}),
        message(b"N.", **{"content-type": "application/x-python-serialize"}),
    ]
    fleet.queue.lpush(MESSAGES, *rubbish)
    queue(fleet, 1, 2, 3)
    fleet.queue.hset(f"pretune:jobs:cpu:job:{problem_key(gemm(1))}", "spec", b"rubbish")
    fleet.queue.hset(f"pretune:jobs:cpu:job:{problem_key(gemm(2))}", "spec", NEWER)
    worker = lab.worker()
    assert isinstance(outcome(fleet, 3), Record)
    assert outcome(fleet, 1).reason == "damaged"
    assert outcome(fleet, 2).reason == "newer"
    assert worker.output.count("dropped a message") == len(rubbish) - 1  # Celery reconnects after "{}"
    assert "upgrade pretune" in worker.output and "the limit is 4096" in worker.output

    fleet.cache.hset("pretune:plans:cpu", problem_key(gemm(3)), b"rubbish")
    assert queue(fleet, 1, 3, retry_failed=True).counts == {"queued": 2}
    assert isinstance(outcome(fleet, 1), Record) and isinstance(outcome(fleet, 3), Record)
    assert worker.output.count("serving cpu") == 1


def test_a_message_is_msgpack_with_these_bytes(fleet):
    fleet.wake("cpu")
    message = json.loads(fleet.queue.rpop(f"pretune:celery:{queue_name('cpu')}"))
    assert (message["content-type"], message["headers"]["task"]) == ("application/x-msgpack", TASK)
    [packed], keywords, _ = msgspec.msgpack.decode(base64.b64decode(message["body"]))
    assert (packed.hex(), keywords) == ("9301cec3d52659c40c81a6746172676574a3637075", {})


def test_the_fleet_role_works_on_a_separate_queue_and_shows_no_secret(lab, cli, tmp_path, monkeypatch):
    password = "s3cr3t/p@ss#word"
    roles = (Path(__file__).parents[2] / "deploy/redis").glob("*.acl")
    [role] = (line for path in roles for line in path.read_text().splitlines() if line.startswith("user fleet "))
    config = f'{role} ">{password}"', "user default off"
    with RedisServer(tmp_path / "plans", *config) as plans, RedisServer(tmp_path / "queue", *config) as broker:
        urls = [server.url.replace("//", f"//fleet:{password}@") for server in (plans, broker)]
        monkeypatch.setenv("PRETUNE_URL", urls[0])
        monkeypatch.setenv("PRETUNE_BROKER_URL", urls[1])
        worker = lab.worker(CELERY_BROKER_URL=f"redis+socket://{tmp_path}/absent.sock")
        assert cli("submit", write_workload(tmp_path / "w", [gemm(8)]), "--wait").status == 0
        with Fleet(*urls) as fleet:
            assert (fleet.plans.count("cpu"), fleet.cache.exists("pretune:jobs:cpu:counts")) == (1, 0)
        shown = [Path(f"/proc/{pid}/cmdline").read_text() for pid in descendants(worker.pid)]
        broker.stop()
        eventually(lambda: "Cannot connect" in worker.output)
        unreachable = cli("status")
        assert unreachable.status == 1 and f"cannot reach Redis at {broker.url}" in unreachable.err
        assert "s3cr3t" not in "".join([*shown, worker.output, unreachable.err])
