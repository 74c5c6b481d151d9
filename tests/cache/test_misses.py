import time

from pretune.cache import keys, misses, targets
from pretune.schema import wire
from pretune.schema.target import Target
from pretune.workloads.tally import MAX_COUNT
from tests.support.records import H200, gemm, pool, tuned


def test_misses_add_up_and_come_most_called_first(redis_client):
    misses.note(redis_client, "cpu", {gemm(1): 2, gemm(2): 3, gemm(3): 1}, {"hits": 5})
    misses.note(redis_client, "cpu", {gemm(1): 2}, {"hits": 1, "timeouts": 1})
    assert misses.most_called(redis_client, "cpu") == [(gemm(1), 4), (gemm(2), 3), (gemm(3), 1)]
    assert misses.most_called(redis_client, "cpu", limit=1) == [(gemm(1), 4)]
    assert len(misses.most_called(redis_client, "cpu", min_calls=3)) == 2
    assert misses.event_counts(redis_client, "cpu") == {"hits": 6, "timeouts": 1}


def test_endless_new_shapes_displace_only_the_least_called(redis_client):
    misses.note(redis_client, "cpu", {gemm(1): 2})
    misses.note(redis_client, "cpu", {gemm(m): 1 for m in range(2, misses.MAX_MISSES + 100)})
    assert misses.count_misses(redis_client, "cpu") == misses.MAX_MISSES
    assert misses.most_called(redis_client, "cpu", limit=1) == [(gemm(1), 2)]
    assert redis_client.ttl(keys.misses("cpu")) > 0


def test_a_miss_goes_when_it_is_tuned_or_removed(store, redis_client):
    misses.note(redis_client, "cpu", {gemm(m): m for m in (1, 2, 3)})
    store.publish(tuned(gemm(1)))
    misses.remove(redis_client, "cpu", [gemm(2)])
    assert misses.most_called(redis_client, "cpu") == [(gemm(3), 3)]


def test_what_a_faulty_runtime_notes_is_not_believed(redis_client):
    rubbish = {
        b"\xc1": 9,
        b"x" * 10_000: 9,
        wire.pack({"op": "gemm", "dtype": "f32", "m": -1, "n": 1, "k": 1}): 9,
        wire.pack({"op": "gemm", "dtype": "f32", "m": 1, "n": 1, "k": 1, "batch": 1}): 9,
        wire.pack(gemm(2)): float("inf"),
    }
    redis_client.zadd(keys.misses("cpu"), rubbish | {wire.pack(gemm(1)): 1})
    redis_client.zadd(keys.counts("cpu"), {"hits": 1, 'a"\n': 1, b"\xff": 1, "timeouts": float("inf"), "less": -1})
    redis_client.zadd(keys.RUNTIMES_SEEN, {H200: time.time() + 1e9, "\x1b[2J": time.time(), "cpu": 1})
    assert misses.most_called(redis_client, "cpu", limit=2) == [(gemm(1), 1)]
    assert misses.count_misses(redis_client, "cpu") == 1
    assert misses.event_counts(redis_client, "cpu") == {"hits": 1}
    [(target, seen)] = targets.runtime_targets(redis_client).items()
    assert target == Target.parse(H200) and seen <= time.time()


def test_a_runtimes_target_is_visible_without_becoming_known(redis_client):
    misses.note(redis_client, H200, {}, {"fallbacks": 1})
    assert list(targets.runtime_targets(redis_client)) == [Target.parse(H200)]
    assert targets.known_targets(redis_client) == []


def test_calls_add_up_to_no_more_than_a_workload_may_state(redis_client):
    for _ in range(2):
        misses.note(redis_client, "cpu", {gemm(): MAX_COUNT})
    assert misses.most_called(redis_client, "cpu") == [(gemm(), MAX_COUNT)]


def test_misses_of_every_op_come_in_one_order(store, redis_client):
    misses.note(redis_client, "cpu", {gemm(1): 1, pool(2): 2, gemm(3): 3, pool(4): 4, pool(5): 5})
    store.publish(tuned(pool(5)))
    misses.remove(redis_client, "cpu", [pool(4)])
    assert misses.most_called(redis_client, "cpu", limit=2) == [(gemm(3), 3), (pool(2), 2)]
