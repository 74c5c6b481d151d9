"""The inbox, and the role that may write nothing else."""

import json
import random
import re
import subprocess
from pathlib import Path

import msgspec
import pytest
from redis.exceptions import NoPermissionError

import pretune
from pretune.cache import targets
from pretune.jobs.fleet import Fleet
from pretune.jobs.inbox import KEY, Verdict
from pretune.jobs.job import Failure
from pretune.jobs.pools import join_pool
from pretune.monitoring.pages import answer, pool_demand
from pretune.producer.inbox import take_in
from pretune.schema.problem import problem_fields, problem_key
from pretune.schema.target import Target, TargetInfo
from tests.support.fleet import queue, write_workload
from tests.support.manual import blocks
from tests.support.programs import need_program
from tests.support.records import H200, gemm, tuned
from tests.support.redis_server import RedisServer, eventually


def message(m=8, **more):
    return msgspec.msgpack.encode({"problem": problem_fields(gemm(m))} | more)


def drain(fleet):
    while take_in(fleet):
        pass


def in_line(jobs):
    return [spec.problem.m for spec in jobs.specs(jobs.keys("queued")[::-1])]


def serve(fleet, pool, target_id):
    targets.register(fleet.cache, TargetInfo(Target.parse(target_id)))
    join_pool(fleet.queue, pool, target_id, replace=True)


def test_messages_reach_their_targets_with_their_options(fleet, jobs):
    serve(fleet, "small", "cpu")
    serve(fleet, "large", H200)
    urgent = message(2, target="cpu", priority="urgent", effort="quick", pool=None)
    fleet.inbox.push([message(1), urgent, message(3, pool="large"), message(1)])
    drain(fleet)
    assert (in_line(jobs), in_line(fleet.jobs(H200))) == ([2, 1], [1, 3])
    assert [jobs.claim(worker, 60).effort for worker in "ab"] == ["quick", "standard"]


def test_a_bad_message_harms_no_other_and_status_says_why(fleet, jobs, cli):
    bad = {
        "not JSON": json.dumps({"problem": problem_fields(gemm())}).encode(),
        "5242880 bytes; the limit is 4096": b"x" * (5 << 20),
        "truncated": b"",
        "Expected `object`, got `array`": b"\x90",
        "missing required field `problem`": b"\x80",
        "unknown field `efort`": message(efort="quick"),
        "$.priority": message(priority="now"),
        "not a target id": message(target="h200\x1b[2J"),
        "not a pool name": message(pool="a:b"),
        "field 'm'": message(problem=problem_fields(gemm()) | {"m": [1, 2]}),
        "field 'op'": message(problem={"op": "fft"}),
        r"\x91\x01": b"\x81\xa7problem\x81\xa1m" + b"\x91" * 4000 + b"\x01",
    }
    fleet.inbox.push(
        [each for m, rubbish in enumerate(bad.values(), 1) for each in (rubbish, message(m, target="cpu"))]
    )
    drain(fleet)
    assert in_line(jobs) == list(range(1, len(bad) + 1))
    inbox = json.loads(cli("status", "--json", "--failures", 20).out)["inbox"]
    assert (inbox["waiting"], inbox["refused"]) == (0, len(bad))
    for words, reason in zip(bad, inbox["reasons"][::-1], strict=True):
        assert words in reason
    shown = cli("status").out
    assert "12 messages were refused" in shown and "not a target id" in shown and "\x1b" not in shown
    assert "pretune_inbox_refused_total 12.0\n" in answer(fleet, "/metrics").body


def test_no_damage_to_a_message_stops_the_inbox(fleet):
    sound, generator = message(target="cpu", effort="quick", workspace_limit=1 << 20), random.Random(0)
    for place in range(len(sound)):
        fleet.inbox.push([sound[:place], sound[:place] + generator.randbytes(1) + sound[place + 1 :]])
    drain(fleet)
    assert fleet.inbox.state().waiting == 0 and fleet.inbox.state().refused > len(sound)


def test_a_reader_that_dies_or_dawdles_loses_nothing(fleet, jobs):
    def die(messages):
        raise SystemExit

    def dawdle(messages):
        fleet.queue.delete(f"{KEY}:turn")
        drain(fleet)
        fleet.inbox.push([message(2, target="cpu")])
        return [Verdict("queued")] * len(messages)

    fleet.inbox.push([message(1, target="cpu")])
    with pytest.raises(SystemExit):
        fleet.inbox.take(die)
    assert take_in(fleet) == 0 and 0 < fleet.queue.ttl(f"{KEY}:turn") <= 10
    fleet.queue.delete(f"{KEY}:turn")
    fleet.inbox.take(dawdle)
    drain(fleet)
    assert in_line(jobs) == [1, 2]


def test_a_message_waits_for_its_pool_and_wakes_only_that(fleet, jobs, cli):
    serve(fleet, "large", H200)
    fleet.inbox.push([message(1, pool="small"), b"rubbish"])
    assert pool_demand(fleet, "large")["demand"] == 0
    drain(fleet)
    assert "1 messages wait for the pool small" in cli("status").out
    serve(fleet, "small", "cpu")
    assert [pool_demand(fleet, pool)["demand"] for pool in ("small", "large")] == [1, 0]
    drain(fleet)
    assert (in_line(jobs), fleet.inbox.parked()) == ([1], {})
    jobs.cancel(jobs.keys("queued"))
    for address, demands in (({"target": H200}, [0, 1]), ({"pool": "small"}, [1, 0]), ({}, [1, 1])):
        fleet.inbox.push([message(**address)])
        assert [pool_demand(fleet, pool)["demand"] for pool in ("small", "large")] == demands
        fleet.queue.delete(KEY)


def test_a_message_cannot_narrow_a_job_or_a_record(fleet, jobs):
    queue(fleet, 1, effort="standard", priority="urgent")
    fleet.plans.publish(tuned(gemm(2)))
    spoilers = [message(m, target="cpu", effort="exhaustive", priority="bulk", workspace_limit=0) for m in (3, 2, 1)]
    fleet.inbox.push(spoilers)
    drain(fleet)
    specs = jobs.specs(jobs.keys("queued")[::-1])
    assert [(spec.problem.m, spec.limit) for spec in specs] == [(1, None), (3, 0), (2, 1 << 30)]


@pytest.fixture
def roles(tmp_path):
    shipped = (Path(__file__).parents[2] / "deploy/redis/users.acl").read_text()
    (tmp_path / "users.acl").write_text(re.sub(r"(?m)^user (\w+) on .*", r"\g<0> >\1", shipped))
    with RedisServer(tmp_path / "redis", f'aclfile "{tmp_path}/users.acl"') as server:
        yield {role: server.url.replace("//", f"//{role}:{role}@") for role in ("fleet", "producer")}


def test_the_role_submits_and_follows_from_a_shell_python_and_the_command(roles, lab, cli, tmp_path, monkeypatch):
    need_program("redis-cli")
    monkeypatch.setenv("PRETUNE_URL", roles["producer"])
    [example] = [block for block in blocks("docs/formats.md", "bash") if KEY in block]
    assert subprocess.run(["bash", "-c", example], capture_output=True, text=True).stdout == "1\n"
    with pretune.Producer() as producer:
        batch = producer.submit(gemm(1), target="cpu", effort="quick")
        with pytest.raises(pretune.WaitTimeout):
            batch.wait(0)
        with pytest.raises(pretune.PretuneError, match="the role `fleet`"):
            batch.cancel()
        assert "inbox: 2 messages wait" in cli("status").out

        lab.worker("--pool", "small", PRETUNE_URL=roles["fleet"])
        assert batch.wait(120).results()[0].record.problem == gemm(1)
        ended = cli("submit", write_workload(tmp_path / "w", [gemm(1), gemm(2)]), "--effort", "quick", "--wait")
        assert (ended.status, ended.out) == (0, "cpu: 1 queued, 1 already tuned\ncpu: 1 tuned, 0 failed\n")
        eventually(lambda: cli("status", "--json", "--pool", "small").targets["cpu"]["tuned"] == 3)
        assert producer.fleet.plans.get_many("cpu", [pretune.Gemm(dtype="f32", m=64, n=48, k=32)])[0].plans


def test_the_role_follows_a_retried_job_past_its_old_failure(roles):
    with Fleet(roles["fleet"]) as fleet, pretune.Producer(roles["producer"]) as producer:
        jobs = fleet.jobs("cpu")
        queue(fleet, 8)
        jobs.fail("worker", jobs.claim("worker", 60).key, Failure("error", "a bug"), 0)
        batch = producer.submit(gemm(8), target="cpu", retry_failed=True)
        assert batch.failures() == []
        drain(fleet)
        assert (batch.failures(), jobs.states([problem_key(gemm(8))])) == ([], ["queued"])


def test_the_role_can_write_no_plan_and_spoil_no_job_or_message(roles):
    with Fleet(roles["fleet"]) as fleet, Fleet(roles["producer"]) as theirs:
        fleet.plans.publish(tuned(gemm(1), attachment=b"code"))
        queue(fleet, 2)
        fleet.inbox.push([b"rubbish", message(pool="absent")])
        drain(fleet)
        theirs.inbox.push([message()])
        before = {key: fleet.cache.dump(key) for key in fleet.cache.scan_iter()}
        refused = [("EVAL", "return 1", 0), ("FLUSHALL",), ("RENAME", KEY, "pretune:other"), ("LRANGE", KEY, 0, -1)]
        refused += [("RPUSH", key, 1) for key in before if key != KEY.encode()]
        for key in before:
            refused += [("SET", key, 1), ("HSET", key, 1, 1), ("LPUSH", key, 1), ("DEL", key), ("EXPIRE", key, 0)]
            refused += [("ZADD", key, 1, 1), ("ZREM", key, 1), ("LPOP", key), ("LTRIM", key, 1, 0), ("LSET", key, 0, 1)]
        for command in refused:
            with pytest.raises(NoPermissionError):
                theirs.cache.execute_command(*command)
        assert {key: fleet.cache.dump(key) for key in fleet.cache.scan_iter()} == before


def test_a_message_that_cannot_be_queued_is_refused_alone(fleet, jobs):
    fleet.queue.set(f"pretune:jobs:cpu:job:{problem_key(gemm(2))}", "of the wrong type")
    fleet.inbox.push([msgspec.msgpack.encode({"problem": problem_fields(gemm(m)), "target": "cpu"}) for m in (1, 2, 3)])
    assert take_in(fleet) == 3 and in_line(jobs) == [1, 3]
    [reason] = fleet.inbox.state(5).reasons
    assert "WRONGTYPE" in reason and "m=2" in reason
