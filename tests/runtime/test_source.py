"""The runtime's source. What an outage costs is counted here, in timeouts; benchmarks/cache_scale.py times it."""

import socket
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec
import pytest

from pretune import settings
from pretune.cache import keys, misses, targets
from pretune.cache.home import SNAPSHOT_NAME, edit_home
from pretune.cache.reading import Miss
from pretune.cache.transfer import export_snapshot
from pretune.runtime import miss_reporter as notes
from pretune.runtime import source_kinds
from pretune.runtime.source import PlanSource
from pretune.schema.errors import CacheWarning
from pretune.schema.problem import problem_key
from pretune.schema.record import Record
from pretune.schema.target import CPU, Target, TargetInfo
from tests.support.records import H200, H200_UPGRADED, gemm, tuned
from tests.support.redis_relay import Relay
from tests.support.redis_server import eventually

RESULT = tuned(gemm(), attachment=b"code")
DIGEST = RESULT.record.best.attachment
PATIENT = "20000"


def source(url=None, target=CPU, timeout_ms=PATIENT, **changes):
    return PlanSource(replace(settings.load(url), timeout_ms=timeout_ms, **changes), target)


def serves(plans):
    return plans.fetch([gemm()]) == [RESULT.record]


def reason(plans):
    return plans.fetch([gemm()])[0].reason


@pytest.fixture
def filled(store, redis_url):
    store.publish(RESULT)
    return redis_url


@pytest.fixture
def relay(filled, redis_server):
    with Relay(redis_server) as relay:
        yield relay


@pytest.mark.parametrize("place", ["redis", "snapshot", "home"])
def test_each_origin_serves_records_and_attachments(place, filled, store, pretune_home, tmp_path):
    written, _ = export_snapshot(store, pretune_home / SNAPSHOT_NAME if place == "home" else tmp_path / "plans")
    plans = source(filled if place == "redis" else None, snapshot=tmp_path / "plans" if place == "snapshot" else None)
    assert plans.fetch([gemm(9), gemm()]) == [Miss("absent"), RESULT.record]
    assert (plans.attachment(DIGEST), plans.attachment("0" * 32), plans.fetch([])) == (b"code", None, [])
    assert plans.snapshot_digest == (written.digest if place == "snapshot" else None)
    plans.note_miss(gemm(9))
    plans.close()
    assert reason(plans) == "unreachable"


def test_a_pinned_runtime_reports_its_misses_and_takes_no_plan_from_redis(filled, store, redis_client, tmp_path):
    export_snapshot(store, tmp_path / "plans")
    store.publish(tuned(gemm(9)))
    plans = source(filled, snapshot=tmp_path / "plans")
    assert plans.fetch([gemm(), gemm(9)]) == [RESULT.record, Miss("absent")]
    plans.note_miss(gemm(10), 3)
    plans.flush()
    assert misses.most_called(redis_client, "cpu") == [(gemm(10), 3)]


def test_a_pinned_runtime_needs_no_redis(filled, store, redis_server, tmp_path):
    export_snapshot(store, tmp_path / "plans")
    with redis_server.paused():
        plans = source(filled, snapshot=tmp_path / "plans", timeout_ms="")
        plans.note_miss(gemm(9))
        assert serves(plans) and plans.stats()["timeouts"] == 0
        plans.flush()
    with pytest.warns(CacheWarning, match="Misses are not reported"):
        assert serves(source("http://wrong", snapshot=tmp_path / "plans"))


@pytest.mark.parametrize("verified_bytes", [0, 1 << 20], ids=["large", "small"])
def test_a_damaged_snapshot_warns_once_and_serves_what_is_whole(store, tmp_path, monkeypatch, verified_bytes):
    monkeypatch.setattr("pretune.runtime.source_kinds._VERIFIED_BYTES", verified_bytes)
    results = [tuned(gemm(m)) for m in range(1, 21)]
    store.publish_many(results)
    export_snapshot(store, path := tmp_path / "plans")
    key = bytes.fromhex(store.keys("cpu")[10])
    path.write_bytes(path.read_bytes().replace(key, b"\0" + key[1:]))
    with pytest.warns(CacheWarning, match="plans is damaged") as caught:
        plans = source(snapshot=path)
        assert [plans.fetch([each.record.problem]) for each in results] == [[each.record] for each in results]
    assert len(caught) == 1


def test_the_home_is_followed_as_it_changes(pretune_home):
    plans = source()
    assert reason(plans) == "absent"
    with edit_home(pretune_home) as home:
        home.publish(RESULT)
    assert serves(plans)


def test_a_home_that_stays_as_it_is_is_not_opened_for_each_miss(pretune_home, monkeypatch):
    with edit_home(pretune_home) as home:
        home.publish(RESULT)
    plans, opened, open_home = source(), [], source_kinds.open_home
    monkeypatch.setattr(
        source_kinds, "open_home", lambda *given, **named: opened.append(1) or open_home(*given, **named)
    )
    monkeypatch.setattr("pretune.cache.home._COARSEST_CLOCK_S", 0)
    assert all(plans.fetch([gemm(m=m)])[0].reason == "absent" for m in range(300, 400)) and len(opened) < 12
    assert serves(plans)
    time.sleep(0.02)
    with edit_home(pretune_home) as home:
        home.publish(later := tuned(gemm(m=400)))
    assert plans.fetch([gemm(m=400)]) == [later.record]


def test_two_hundred_problems_take_one_round_trip(relay, store):
    store.publish_many(tuned(gemm(m)) for m in range(1, 201))
    plans = source(relay.url)
    eventually(lambda: relay.round_trips == 1)  # the login
    assert [record.problem.m for record in plans.fetch([gemm(m) for m in range(1, 201)])] == list(range(1, 201))
    assert (relay.round_trips, plans.stats()["round_trips"]) == (2, 1)


def test_a_dead_redis_warns_once_and_is_found_again(filled, redis_server):
    redis_server.stop()
    with pytest.warns(CacheWarning, match="unreachable: Connection refused") as caught:
        first, second = source(filled), source(filled)
        assert (reason(first), reason(second), first.attachment(DIGEST)) == ("unreachable", "unreachable", None)
        first.note_miss(gemm(9), 3)
        first.flush()
        redis_server.start()
        eventually(lambda: serves(second))
    assert len(caught) == 1
    with redis_server.client() as client:
        assert eventually(lambda: misses.most_called(client, "cpu")) == [(gemm(9), 3)]


def test_a_restart_between_lookups_goes_unnoticed(filled, redis_server):
    plans = source(filled)
    assert serves(plans)
    redis_server.restart()
    assert serves(plans)


def assert_one_timeout(url):
    """However many sources ask, and however often, only the first lookup waits."""
    with pytest.warns(CacheWarning, match="no answer within 75 ms") as caught:
        sources = [source(url, timeout_ms="") for _ in range(3)]
        for _ in range(20):
            assert {reason(plans) for plans in sources} == {"unreachable"}
            time.sleep(0.02)
    assert (len(caught), sum(plans.stats()["timeouts"] for plans in sources)) == (1, 1)
    return sources[0]


def test_a_silent_redis_costs_one_timeout_which_the_fleet_hears_of(filled, redis_server, redis_client):
    with redis_server.paused():
        plans = assert_one_timeout(filled)
    eventually(lambda: serves(plans))
    eventually(lambda: plans.flush() or misses.event_counts(redis_client, "cpu").get("timeouts"))


@pytest.mark.parametrize("drip", [(1, 0.02), (16, 0.02), (1, 0.0005)], ids=["slow", "all but a ping", "unbroken"])
def test_a_trickling_redis_costs_one_timeout(relay, drip):
    relay.drip = drip
    plans = assert_one_timeout(relay.url)
    relay.drip = None
    eventually(lambda: serves(plans))


def test_a_name_server_that_never_answers_costs_one_timeout(filled, monkeypatch):
    answer, resolve = threading.Event(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments: answer.wait() and resolve(*arguments))
    plans = assert_one_timeout(filled)
    answer.set()
    eventually(lambda: serves(plans))


def test_a_caller_can_choose_to_wait(relay, monkeypatch):
    relay.delay_s = 0.3
    monkeypatch.setenv("PRETUNE_TIMEOUT_MS", PATIENT)
    assert serves(PlanSource(settings.load(relay.url), CPU))
    assert source(relay.url, timeout_ms="").fetch([gemm()], timeout_s=20) == [RESULT.record]


@pytest.mark.parametrize("reply", [b"HTTP/1.1 400 Bad Request\r\n\r\n", b"", b"+PONG\r\n+PONG\r\n"])
def test_what_is_not_redis_is_an_outage(reply):
    def answer():
        with listener.accept()[0] as client:
            client.recv(100)
            client.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(answer)
        with pytest.warns(CacheWarning, match="not Redis|closed by server|reset by peer"):
            assert reason(source(f"redis://127.0.0.1:{listener.getsockname()[1]}")) == "unreachable"


@pytest.mark.parametrize(("data", "why"), [(b"rubbish", "damaged"), (msgspec.msgpack.encode([2]), "newer")])
def test_an_unreadable_record_warns_once_and_spares_the_rest(filled, redis_client, data, why):
    redis_client.hset(keys.plans("cpu"), mapping={problem_key(gemm(m)): data for m in (1, 2)})
    with pytest.warns(CacheWarning, match="m=1 .*(damaged|upgrade)") as caught:
        first, second, sound = source(filled).fetch([gemm(1), gemm(2), gemm()])
    assert (first.reason, second.reason, sound, len(caught)) == (why, why, RESULT.record, 1)


def test_a_damaged_attachment_or_key_is_a_warning(filled, redis_client):
    redis_client.set(keys.ATTACHMENT + DIGEST, b"other")
    redis_client.set(keys.plans("cpu"), b"not a hash")
    with pytest.warns(CacheWarning, match="damaged"):
        assert (source(filled).attachment(DIGEST), reason(source(filled))) == (None, "damaged")


def test_bad_settings_warn_and_miss(tmp_path, pretune_home):
    (pretune_home / SNAPSHOT_NAME).write_text("rubbish")
    for changes, words in [
        ({"url": "redis://:hunter2"}, "the Redis URL has no valid host"),
        ({"snapshot": tmp_path / "none"}, "cannot read the snapshot"),
        ({"snapshot": pretune_home / SNAPSHOT_NAME}, "not a pretune snapshot"),
        ({}, "delete that file"),
        ({"timeout_ms": "nan"}, "PRETUNE_TIMEOUT_MS must be"),
    ]:
        with pytest.warns(CacheWarning, match=words) as caught:
            plans = source(**changes)
            assert reason(plans) in ("unreachable", "damaged") and plans.attachment(DIGEST) is None
        assert len(caught) == 1 and "hunter2" not in str(caught[0].message)


def test_warnings_as_errors_do_not_fail_the_caller(tmp_path, capsys):
    with warnings.catch_warnings(action="error"):
        assert reason(source(snapshot=tmp_path / "none")) == "unreachable"
    assert "CacheWarning: pretune: cannot read the snapshot" in capsys.readouterr().err


@pytest.mark.parametrize("fleet_has", ["a worker", "plans", "a snapshot"])
def test_other_library_versions_are_named(fleet_has, store, redis_client, redis_url, tmp_path):
    if fleet_has == "a worker":
        targets.register(redis_client, TargetInfo(Target.parse(H200)))
    else:
        store.publish(tuned(gemm(), H200))
    export_snapshot(store, tmp_path / "plans")
    snapshot = tmp_path / "plans" if fleet_has == "a snapshot" else None
    with pytest.warns(CacheWarning, match=r"\(cuDNN 9.19.0, not 9.20.0\)") as caught:
        plans = source(redis_url, Target.parse(H200_UPGRADED), snapshot=snapshot)
        assert reason(plans) == reason(plans) == "absent"
    assert len(caught) == 1
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert reason(source(redis_url, CPU, snapshot=snapshot)) == "absent"
    assert not caught


def test_threads_get_their_own_answers_and_every_note_arrives(store, redis_url, redis_client):
    store.publish_many(tuned(gemm(m)) for m in range(1, 17))
    plans = source(redis_url)

    def work(m):
        for _ in range(50):
            assert plans.fetch([gemm(m)])[0].problem.m == m
            plans.note_miss(gemm(100))
            plans.count("hits")

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(1, 17)))
    plans.flush()
    assert misses.most_called(redis_client, "cpu") == [(gemm(100), 800)]
    assert misses.event_counts(redis_client, "cpu")["hits"] == plans.stats()["hits"] == 800


def test_time_in_line_is_not_charged_to_the_server(relay, store):
    """Each reply takes a tenth of the wait, and the last in line waits for 15 of them."""
    store.publish_many(tuned(gemm(m)) for m in range(1, 17))
    plans = source(relay.url, timeout_ms="600")
    assert isinstance(plans.fetch([gemm(1)], timeout_s=20)[0], Record)
    relay.delay_s = 0.06
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda m: plans.fetch([gemm(m)])[0].problem.m, range(1, 17))) == list(range(1, 17))


def test_a_line_at_a_silent_redis_costs_one_timeout(filled, redis_server):
    plans = source(filled, timeout_ms="")
    assert plans.fetch([gemm()], timeout_s=20) == [RESULT.record]
    with redis_server.paused(), pytest.warns(CacheWarning), ThreadPoolExecutor(16) as pool:
        assert set(pool.map(lambda _: reason(plans), range(16))) == {"unreachable"}
    assert plans.stats()["timeouts"] == 1


def test_a_patient_caller_in_front_does_not_hold_up_a_hasty_one(filled, redis_server):
    plans = source(filled, timeout_ms="")
    assert plans.fetch([gemm()], timeout_s=20) == [RESULT.record]
    with ThreadPoolExecutor() as pool, redis_server.paused():
        patient = pool.submit(plans.fetch, [gemm()], 600)
        eventually(plans._origin._link._turn.locked)
        with pytest.warns(CacheWarning, match="no answer within 75 ms"):
            assert reason(plans) == "unreachable"
        assert not patient.done()


def test_pending_misses_are_bounded_during_an_outage(redis_server):
    redis_server.stop()
    plans = source(redis_server.url)
    with pytest.warns(CacheWarning):
        reason(plans)
    for m in (*range(1, notes.MAX_PENDING + 500), 1):
        plans.note_miss(gemm(m))
    redis_server.start()
    with redis_server.client() as client:
        eventually(lambda: misses.count_misses(client, "cpu") >= notes.MAX_PENDING)
        plans.flush()
        assert misses.count_misses(client, "cpu") == notes.MAX_PENDING
        assert misses.most_called(client, "cpu", limit=1) == [(gemm(1), 2)]


def test_a_full_redis_still_serves_plans(filled, redis_client):
    redis_client.config_set("maxmemory", 1)
    plans = source(filled)
    plans.note_miss(gemm(9))
    plans.flush()
    assert serves(plans)


FORKS = """
import multiprocessing, sys, threading
from pretune import settings
from pretune.runtime.source import PlanSource
from pretune.schema.target import CPU
from tests.support.records import gemm

plans = PlanSource(settings.load(), CPU)
plans.note_miss(gemm(1), 5)

def work(noted):
    for _ in range(100):
        assert plans.fetch([gemm()])[0].problem == gemm()
        plans.note_miss(gemm(noted))

busy = threading.Thread(target=work, args=(2,))
busy.start()
children = [multiprocessing.get_context("fork").Process(target=work, args=(3,)) for _ in range(4)]
for child in children:
    child.start()
for each in (*children, busy):
    each.join()
assert not any(child.exitcode for child in children)
assert not {"celery", "kombu"} & set(sys.modules)
"""


def test_forks_share_nothing_and_notes_are_flushed_at_exit(filled, redis_client, python):
    python("-c", FORKS, PRETUNE_URL=filled, PRETUNE_TIMEOUT_MS=PATIENT)
    assert misses.most_called(redis_client, "cpu") == [(gemm(3), 400), (gemm(2), 100), (gemm(1), 5)]


IMPORTS = """
import sys, threading
from pretune import settings
from pretune.runtime.source import PlanSource
from pretune.schema.target import CPU
from tests.support.records import gemm

late = []
is_main = lambda: threading.current_thread() is threading.main_thread()
sys.addaudithook(lambda event, details: event == "import" and not is_main() and late.append(details[0]))
assert PlanSource(settings.load(), CPU).fetch([gemm()])[0].problem == gemm()
assert not late, late
"""


def test_no_other_thread_imports_since_a_fork_would_leave_that_import_locked(filled, python):
    python("-c", IMPORTS, PRETUNE_URL=filled, PRETUNE_TIMEOUT_MS=PATIENT)


def test_an_endless_reply_is_an_outage(filled, redis_client, monkeypatch):
    monkeypatch.setattr("pretune.cache.exchange._MAX_REPLY_BYTES", 1 << 20)
    redis_client.set(keys.ATTACHMENT + DIGEST, bytes(2 << 20))
    with pytest.warns(CacheWarning, match="too long"):
        assert source(filled).attachment(DIGEST) is None


def test_a_crowd_gets_its_plans_while_records_are_published(python, tmp_path):
    command = "-m", "benchmarks.cache_scale", "crowd", "--runtimes", 32
    figures = msgspec.json.decode(python(*command, PRETUNE_TIMEOUT_MS=PATIENT, BENCHMARK_RESULTS=tmp_path).stdout)
    assert figures["plain"]["got_all"] == figures["TLS"]["got_all"] == 32
