from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import redis

from pretune.cache import keys, misses, targets
from pretune.cache.plans import PlanStore
from pretune.cache.reading import Miss
from pretune.schema import wire
from pretune.schema.errors import PretuneError
from pretune.schema.plan import NumpyPlan, plan_id
from pretune.schema.problem import problem_key
from pretune.schema.record import Tuned
from pretune.schema.target import CPU, Ceilings, Target, TargetInfo
from tests.support.records import H200, gemm, pool, tuned

KEY = problem_key(gemm())
FAST, SLOW = (plan_id(NumpyPlan(name)) for name in ("fast", "slow"))


def held(store, target="cpu"):
    [found] = store.get_many(target, [gemm()])
    return found.reason if isinstance(found, Miss) else [ranked.plan.algorithm for ranked in found.plans]


def attachments_in(client):
    return {client.get(key) for key in client.scan_iter(keys.ATTACHMENT + "*")}


def test_only_a_retune_replaces_a_record(any_store):
    assert any_store.publish(tuned(gemm())) == "stored"
    assert any_store.publish(tuned(gemm(), plans=["other"])) == "kept"
    assert held(any_store) == ["fast", "slow"]
    assert any_store.publish(tuned(gemm(), plans=["other"]), replace=True) == "stored"
    assert held(any_store) == ["other"]
    assert [(known.id, known.records) for known in any_store.targets()] == [("cpu", 1)]


def test_a_plan_is_never_found_for_another_target(any_store):
    any_store.publish(tuned(gemm(), H200))
    assert (held(any_store), held(any_store, H200)) == ("absent", ["fast", "slow"])


def test_a_batch_may_name_a_problem_twice(any_store):
    assert any_store.publish_many([tuned(gemm()), tuned(gemm(), plans=["other"])]) == {"stored": 1, "kept": 1}


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xc1rubbish",
        wire.pack(tuned(gemm()).record)[:-1] + b"!",
        wire.pack({"plans": 1}),
        wire.pack(tuned(gemm(9)).record),
        wire.pack(tuned(gemm(), H200).record),
    ],
    ids=["empty", "rubbish", "flipped", "wrong shape", "wrong key", "wrong target"],
)
def test_a_damaged_record_gives_way_and_frees_its_attachment(store, redis_client, data):
    store.publish(tuned(gemm(), attachment=b"old"))
    redis_client.hset(keys.plans("cpu"), KEY, data)
    assert (held(store), list(store.records("cpu"))) == ("damaged", [])
    assert store.publish(tuned(gemm(), attachment=b"new")) == "stored"
    assert (store.count("cpu"), attachments_in(redis_client)) == (1, {b"new"})


def test_a_later_releases_record_is_left_alone(store, redis_client):
    redis_client.hset(keys.plans("cpu"), KEY, msgspec.msgpack.encode([2, 0, b""]))
    assert (store.publish(tuned(gemm())), held(store)) == ("kept", "newer")


def test_a_record_that_could_not_be_read_is_not_stored(any_store):
    with pytest.raises(PretuneError, match="read back"):
        any_store.publish(tuned(gemm(), time_us=float("nan")))
    assert held(any_store) == "absent"


def test_a_shared_attachment_goes_with_its_last_record(store, redis_client):
    store.publish_many([tuned(gemm(m), attachment=b"code") for m in (8, 9)])
    store.publish(tuned(gemm(8), attachment=b"code"), replace=True)
    assert store.forget("cpu", [KEY, problem_key(gemm(10))]) == 1
    assert store.attachment(wire.attachment_digest(b"code")) == b"code"
    assert store.forget_target("cpu") == 1
    assert list(redis_client.scan_iter()) == []


def test_attachments_are_checked_both_ways(store, redis_client):
    result = tuned(gemm(), attachment=b"code")
    digest = result.record.best.attachment
    store.publish(Tuned(result.record, {digest: b"other", wire.attachment_digest(b"unnamed"): b"unnamed"}))
    assert attachments_in(redis_client) == set()
    redis_client.set(keys.ATTACHMENT + digest, b"other")
    assert store.attachment(digest) is None


def test_a_ban_outlasts_retunes_and_forgetting(any_store):
    any_store.publish(tuned(gemm()))
    any_store.ban("cpu", KEY, [FAST])
    assert held(any_store) == ["slow"]
    any_store.forget_target("cpu")
    assert any_store.publish(tuned(gemm(), plans=["fast"]), replace=True) == "banned"
    assert any_store.publish(tuned(gemm()), replace=True) == "stored"
    assert held(any_store) == ["slow"]
    assert (any_store.barred("cpu", gemm()), any_store.barred("cpu", gemm(9))) == ({FAST: "banned"}, {})
    assert any_store.ban("cpu", KEY, [SLOW]) == Miss("absent")
    assert any_store.bans("cpu") == {KEY: tuple(sorted([FAST, SLOW]))}


def test_a_ban_frees_only_its_own_plans_attachment(store, redis_client):
    store.publish(tuned(gemm(), plans=["fast", "slow", "last"], attachment=b"code"))
    store.ban("cpu", KEY, [SLOW])
    assert attachments_in(redis_client) == {b"code"}
    store.ban("cpu", KEY, [FAST])
    assert attachments_in(redis_client) == set()


def test_a_ban_between_a_publishers_read_and_write_wins(store, redis_client):
    class Overtaken(PlanStore):
        def _swap(self, target_id, changes):
            store.ban("cpu", KEY, [FAST])
            return super()._swap(target_id, changes)

    assert Overtaken(redis_client).publish(tuned(gemm())) == "stored"
    assert held(store) == ["slow"]


def test_of_racing_publishers_one_wins(store, redis_client):
    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(lambda n: store.publish(tuned(gemm(), attachment=b"%d" % n)), range(32)))
    assert outcomes.count("stored") == 1
    assert attachments_in(redis_client) == {b"%d" % outcomes.index("stored")}


def test_a_full_redis_refuses_a_whole_record_and_can_still_forget(store, redis_client):
    store.publish(tuned(gemm(), attachment=b"old"))
    redis_client.config_set("maxmemory", 1)
    with pytest.raises(redis.ResponseError, match="maxmemory"):
        store.publish(tuned(gemm(), plans=["other"], attachment=b"new"), replace=True)
    assert (held(store), attachments_in(redis_client)) == (["fast", "slow"], {b"old"})
    assert store.forget("cpu", [KEY]) == 1


def test_frequent_paths_scan_nothing(store, redis_client):
    store.publish_many(tuned(gemm(m)) for m in range(1, 701))
    assert len(store.get_many("cpu", map(gemm, range(1, 701)))) == store.targets()[0].records == 700
    misses.most_called(redis_client, "cpu")
    assert not [name for name in redis_client.info("commandstats") if "scan" in name or "keys" in name]
    assert sorted(record.problem.m for record in store.records("cpu")) == list(range(1, 701))


def test_a_workers_description_is_not_displaced_by_an_import(store, redis_client):
    measured, imported = (TargetInfo(Target.parse(H200), Ceilings(speed, {})) for speed in (1.0, 2.0))
    store.publish(tuned(gemm(), H200))
    store.add_target(imported)
    assert store.targets() == [(imported, 1, None, 0)]
    targets.register(redis_client, measured)
    store.add_target(imported)
    [known] = store.targets()
    assert known.info == measured and known.last_seen > 0


def test_a_damaged_description_leaves_the_target_usable(store, redis_client):
    redis_client.hset(keys.TARGETS, mapping={"cpu": b"rubbish", b"\xffno id": b""})
    assert [known.info for known in store.targets()] == [TargetInfo(CPU)]


def test_records_with_no_baseline_are_counted_through_every_change(any_store):
    def counted():
        [known] = any_store.targets()
        return known.records, known.without_baseline

    any_store.publish_many([tuned(gemm(), baseline=None), tuned(gemm(9)), tuned(pool())])
    assert counted() == (3, 1)
    any_store.publish(tuned(gemm()), replace=True)
    any_store.ban("cpu", KEY, [FAST])
    assert counted() == (3, 0)
    any_store.publish(tuned(gemm(9), baseline=None), replace=True)
    any_store.forget("cpu", [problem_key(pool())])
    assert counted() == (2, 1)
