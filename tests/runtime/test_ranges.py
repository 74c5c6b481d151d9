"""What a runtime does with a family's ranges."""

import numpy as np
import pytest
from msgspec.structs import replace

from pretune import CacheWarning, Runtime, problem_key
from pretune.backends.numpy.backend import NumpyLibrary
from pretune.cache import keys
from pretune.cache.misses import most_called
from pretune.cache.plans import PlanStore
from pretune.cache.transfer import export_snapshot
from pretune.runtime import executor, known_families
from pretune.schema.errors import BadInput, PlanError
from pretune.schema.plan import NumpyPlan, plan_id
from pretune.schema.ranges import FamilyRanges
from tests.support import records
from tests.support.ranges import made_up, resampled, span
from tests.support.records import gemm
from tests.support.tuning import keep

RANGES = made_up((2, 99, "split_k", "transposed"), (100, 199), (200, 10**6, "transposed"))
FAMILY = problem_key(RANGES.record.problem)


def chosen(rt, m):
    choice = rt.plan(gemm(m))
    return choice.source, choice.plan.algorithm, choice.reason


@pytest.fixture
def store(redis_client, monkeypatch):
    monkeypatch.setenv("PRETUNE_TIMEOUT_MS", "2000")
    store = PlanStore(redis_client)
    store.publish_many([RANGES, records.tuned(gemm(50), plans=["matmul"])])
    return store


@pytest.mark.parametrize("place", ["redis", "home", "snapshot"])
def test_an_exact_record_comes_first_then_a_range_then_the_heuristic(place, store, redis_url, tmp_path, monkeypatch):
    keep(RANGES, records.tuned(gemm(50), plans=["matmul"]))
    if place == "snapshot":
        export_snapshot(store, tmp_path / "plans")
        monkeypatch.setenv("PRETUNE_SNAPSHOT", str(tmp_path / "plans"))
    rt = Runtime(redis_url if place == "redis" else None, device="cpu")
    assert [chosen(rt, m) for m in (2, 99, 50, 150, 200, 1, 10**6 + 1)] == [
        ("cache", "split_k", None),
        ("cache", "split_k", None),
        ("cache", "matmul", None),
        ("cache", "matmul", None),
        ("cache", "transposed", None),
        ("heuristic", "matmul", "absent"),
        ("heuristic", "matmul", "absent"),
    ]


def test_a_new_size_costs_no_round_trip_and_is_no_miss(store, redis_url, redis_client):
    rt = Runtime(redis_url, device="cpu")
    assert rt.prefetch([RANGES.record.problem]) == 1
    before = rt.stats()["round_trips"]
    for m in range(51, 260):
        assert (rt.matmul(np.ones((m, 32), "f4"), np.ones((32, 16), "f4")) == 32).all()
    rt.flush()
    assert (rt.stats()["round_trips"], rt.stats()["misses"], most_called(redis_client, "cpu")) == (before, 0, [])


def test_with_too_many_records_to_list_each_size_is_looked_up(store, redis_url, monkeypatch):
    monkeypatch.setattr(known_families, "MOST_LISTED", 1)
    rt = Runtime(redis_url, device="cpu")
    assert [chosen(rt, m)[:2] for m in (7, 50, 8)] == [("cache", name) for name in ("split_k", "matmul", "split_k")]


def test_a_known_family_outlasts_redis(store, redis_url, redis_server):
    rt = Runtime(redis_url, device="cpu")
    chosen(rt, 7)
    redis_server.stop()
    assert chosen(rt, 8) == ("cache", "split_k", None)


def test_a_refresh_finds_bans_and_new_exact_records(store, redis_url):
    rt = Runtime(redis_url, device="cpu")
    assert chosen(rt, 7)[1] == chosen(rt, 8)[1] == "split_k"
    store.publish(records.tuned(gemm(7), plans=["matmul"]))
    rt.refresh([gemm(7)])
    assert chosen(rt, 7)[:2] == ("cache", "matmul")
    store.ban("cpu", FAMILY, [plan_id(NumpyPlan("transposed"))])
    rt.refresh([span(gemm(), 1, 9)])
    assert (chosen(rt, 8)[1], chosen(rt, 300)) == ("split_k", ("heuristic", "matmul", "absent"))


def test_the_librarys_refusal_of_a_size_falls_back(monkeypatch):
    build = NumpyLibrary.build

    def checked(library, problem, plan, code):
        if plan.algorithm in {13: ["split_k"], 14: ["split_k", "transposed"]}.get(problem.m, ()):
            raise PlanError("not at this size")
        return build(library, problem, plan, code)

    monkeypatch.setattr(NumpyLibrary, "build", checked)
    keep(RANGES)
    rt = Runtime(device="cpu")
    assert [chosen(rt, m) for m in (13, 14, 15)] == [
        ("cache", "transposed", None),
        ("heuristic", "matmul", "failed"),
        ("cache", "split_k", None),
    ]


def test_the_workspace_limit_and_determinism_hold_at_every_size(monkeypatch):
    build = NumpyLibrary.build

    def growing(library, problem, plan, code):
        built = build(library, problem, plan, code)
        built.workspace_bytes = 256 * problem.m * (plan.algorithm == "split_k")
        return built

    monkeypatch.setattr(NumpyLibrary, "build", growing)
    keep(RANGES)
    rt = Runtime(workspace_limit=256 * 40, device="cpu")
    assert [chosen(rt, m)[1] for m in (40, 41)] == ["split_k", "transposed"]
    first, second = RANGES.record.plans
    keep(replace(RANGES, record=replace(RANGES.record, plans=(replace(first, deterministic=False), second))))
    assert chosen(Runtime(deterministic=True, device="cpu"), 40)[1] == "transposed"


def test_memory_stays_bounded_under_endless_sizes(monkeypatch):
    monkeypatch.setattr(executor, "MOST_BUILT", 32)
    monkeypatch.setattr(executor, "MOST_LOOKUPS", 32)
    keep(RANGES)
    rt = Runtime(device="cpu")
    assert {chosen(rt, m)[0] for m in range(200, 700)} == {"cache"}
    assert rt.stats()["plans"] <= 32 and len(rt._executor(None)._lookups) <= 32


def test_a_familys_key_disables_it(monkeypatch):
    keep(RANGES)
    monkeypatch.setenv("PRETUNE_DISABLE", FAMILY[:8])
    assert chosen(Runtime(device="cpu"), 7) == ("heuristic", "matmul", "disabled")


def test_a_damaged_family_is_warned_of_and_misses(store, redis_url, redis_client):
    redis_client.hset(keys.plans("cpu"), FAMILY, b"rubbish")
    with pytest.warns(CacheWarning, match=f"the family {FAMILY}"):
        assert chosen(Runtime(redis_url, device="cpu"), 7) == ("heuristic", "matmul", "absent")


def test_a_range_has_no_one_plan():
    with pytest.raises(BadInput, match="is a range"):
        Runtime(device="cpu").plan(span(gemm(), 1, 9))


def test_workspace_is_estimated_on_the_line_between_two_samples():
    def growing(samples):
        for each in samples:
            timings = {name: replace(it, workspace_bytes=each.sizes[1] << 20) for name, it in each.timings.items()}
            yield replace(each, timings=timings)

    ranges = FamilyRanges(resampled(made_up((10, 110, "matmul")), growing).record)
    assert [ranges.record_for(records.gemm(m)).best.workspace_bytes >> 20 for m in (10, 50, 110)] == [10, 50, 110]
