"""What the releases stored opens whole. Their own code wrote the data in released/: see make.py there."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from pretune import settings
from pretune.cache import migration, misses
from pretune.cache.connection import connect
from pretune.cache.library import open_library, open_store
from pretune.cache.snapshot import Snapshot
from pretune.cache.transfer import check_snapshot
from pretune.jobs.fleet import open_fleet
from pretune.jobs.job import Failure
from pretune.producer.inbox import take_in
from pretune.runtime.source import PlanSource
from pretune.schema.problem import parse_problem, problem_key
from pretune.schema.record import Record
from pretune.schema.target import CPU
from tests.cache.released.make import GEMM, TUNED, WAITING
from tests.support.manual import ROOT
from tests.support.redis_server import RedisServer, eventually

RELEASED = Path(__file__).with_name("released")
RECORDS = {"6ba80fe": 4, "9c07b97": 7}
each_release = pytest.mark.parametrize("commit", TUNED)


def load(client, commit):
    for command in json.loads((RELEASED / commit / "redis.json").read_text()):
        client.execute_command(*(part.encode("latin-1") for part in command))


def contents(plans):
    keys = plans.keys("cpu")
    records = dict(zip(keys, plans.read("cpu", keys), strict=True))
    code = {digest: data for record in records.values() for digest, data in plans.attachments_of(record).items()}
    assert all(code.values()) and len(list(plans.records("cpu"))) == len(keys)
    known = [(each.info, each.records, each.without_baseline) for each in plans.targets()]
    return records, code, plans.bans("cpu"), known


def exported(commit):
    with Snapshot(RELEASED / commit / "exported") as snapshot:
        return contents(snapshot)


def dumped(client):
    return {key: client.dump(key) for key in client.scan_iter()}


def assert_a_runtime_finds_all(commit, url=None):
    with Snapshot(RELEASED / commit / "exported") as snapshot:
        records = list(snapshot.records("cpu"))
    assert PlanSource(settings.load(url), CPU).fetch([each.problem for each in records], 20) == records


@each_release
def test_a_snapshot_is_imported_whole(commit, cli, pretune_home):
    with Snapshot(RELEASED / commit / "exported") as snapshot:
        check_snapshot(snapshot)
    assert f"Imported {RECORDS[commit]} records" in cli("import", RELEASED / commit / "exported").out
    with open_library(settings.load()) as plans:
        assert contents(plans) == exported(commit)


@each_release
def test_a_home_is_whole_before_and_after_writers_come(commit, pretune_home):
    shutil.copytree(RELEASED / commit / "home", pretune_home, dirs_exist_ok=True)
    with pytest.raises(KeyboardInterrupt), open_store(settings.load()):
        raise KeyboardInterrupt
    for _ in range(3):
        assert_a_runtime_finds_all(commit)
        with open_library(settings.load()) as plans:
            assert contents(plans) == exported(commit)
        with open_store(settings.load()):
            pass
    with open_store(settings.load()) as plans:
        plans.forget_target("cpu")
    with open_store(settings.load()) as plans:
        assert plans.keys("cpu") == []


@each_release
def test_a_redis_is_whole_and_its_jobs_keep_their_order(commit, redis_client, redis_url):
    load(redis_client, commit)
    assert_a_runtime_finds_all(commit, redis_url)
    failed, running, *queued = problems = list(map(parse_problem, WAITING[commit]))
    with open_fleet(settings.load(redis_url)) as fleet:
        jobs = fleet.jobs("cpu")
        assert contents(fleet.plans) == exported(commit)
        assert misses.most_called(fleet.cache, "cpu") == [(problems[0], 5), (problems[-1], 3)]
        assert jobs.keys("failed") == [problem_key(failed)] and jobs.counts().running == 1
        assert jobs.states([problem_key(failed), problem_key(running)]) == [Failure("error", "a bug"), "running"]
        assert [spec.problem for spec in jobs.specs(jobs.keys("queued")[::-1])] == queued
        assert take_in(fleet) == (commit == "9c07b97")
        assert redis_client.keys("*:2") + redis_client.keys("*:2:*") == []
        fleet.plans.forget_target("cpu")
        assert redis_client.keys("pretune:attach*") == []


def test_a_worker_runs_the_waiting_jobs_and_extends_a_stored_range(fleet, lab, cli):
    load(fleet.cache, "9c07b97")
    fleet.queue.zadd("pretune:jobs:cpu:workers", {"old": 0})
    lab.worker()
    wanted = [*WAITING["9c07b97"][1:], GEMM | {"m": 25}, GEMM | {"m": {"between": [10, 14]}}]
    problems = list(map(parse_problem, wanted))
    eventually(lambda: all(isinstance(each, Record) for each in fleet.plans.answers("cpu", problems)), 120)


def test_a_migration_may_be_killed_at_any_command_and_run_twice(redis_client, redis_url, monkeypatch):
    monkeypatch.setattr(migration, "_MOVE", migration._MOVE.replace("200", "1"))

    def migrate(commands_until_killed):
        left = iter(range(commands_until_killed))
        with open_fleet(settings.load(redis_url), ping=False) as fleet:
            execute = fleet.cache.execute_command
            fleet.cache.execute_command = lambda *words, **options: (next(left), execute(*words, **options))[1]
            fleet.migrate()
            return contents(fleet.plans) if commands_until_killed > 999 else None

    for commands in range(20):
        redis_client.flushall()
        load(redis_client, "9c07b97")
        redis_client.hset("pretune:plans:3:cpu", "key", "a later release's")
        with suppress(StopIteration, RuntimeError):
            migrate(commands)
        assert migrate(1000) == exported("9c07b97")
        before = dumped(redis_client)
        migrate(1000)
        assert dumped(redis_client) == before and b"pretune:plans:3:cpu" in before
        assert [calls for _, calls in misses.most_called(redis_client, "cpu")] == [5, 3]
        assert redis_client.zcard("pretune:jobs:cpu:queued") == 3


def test_a_role_that_may_not_migrate_is_told_so_and_a_full_redis_migrates(tmp_path, cli):
    roles = re.sub(r"(?m)^user \w+ on .*", r"\g<0> >secret", (ROOT / "deploy/redis/users.acl").read_text())
    (tmp_path / "users.acl").write_text(roles)
    with RedisServer(tmp_path, f'aclfile "{tmp_path}/users.acl"') as server:
        admin, fleet, runtime = (
            server.url.replace("//", f"//{role}:secret@") for role in ("admin", "fleet", "runtime")
        )
        with connect(admin) as client:
            load(client, "9c07b97")
            client.config_set("maxmemory", 1)
        assert_a_runtime_finds_all("9c07b97", runtime)
        ended = cli("export", "-o", tmp_path / "plans", "--url", runtime)
        assert ended.status == 1 and "with the role `fleet`" in ended.err
        assert cli("export", "-o", tmp_path / "plans", "--url", fleet).status == 0
        assert "Wrote 7 records" in cli("export", "-o", tmp_path / "plans", "--url", runtime).out
