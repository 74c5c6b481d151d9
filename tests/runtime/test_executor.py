"""Which plan a runtime takes, whatever the cache does."""

import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace

from pretune import CacheWarning, Gemm, Runtime, problem_key
from pretune.cache import keys
from pretune.cache.misses import most_called
from pretune.cache.plans import PlanStore
from pretune.ops.gemm import cpu
from pretune.runtime import executor
from pretune.schema.errors import PlanError
from pretune.schema.plan import CudnnPlan, NumpyPlan
from pretune.schema.problem import problem_fields
from tests.support import records
from tests.support.cases import PLAIN
from tests.support.redis_server import eventually
from tests.support.tuning import keep

PROBLEM = records.gemm()
A, B = np.ones((8, 32), "f4"), np.ones((32, 16), "f4")


def runtime(url=None, **options):
    return Runtime(url, device="cpu", **options)


def tuned(*plans, problem=PROBLEM, **first):
    result = records.tuned(problem, plans=plans or ("split_k", "transposed"))
    ranked = (replace(result.record.best, **first), *result.record.plans[1:])
    return replace(result, record=replace(result.record, plans=ranked))


def chosen(rt):
    assert (rt.matmul(A, B) == 32).all()
    choice = rt.plan(PROBLEM)
    return choice.source, choice.plan.algorithm, choice.reason


@pytest.fixture
def store(redis_client, monkeypatch):
    monkeypatch.setenv("PRETUNE_TIMEOUT_MS", "2000")  # these tests are not about a loaded machine
    return PlanStore(redis_client)


def test_a_choice_stays_until_a_refresh_and_misses_are_noted(store, redis_url, redis_client):
    rt = runtime(redis_url)
    assert chosen(rt) == ("heuristic", "matmul", "absent")
    rt.flush()
    assert [miss.problem for miss in most_called(redis_client, "cpu")] == [PROBLEM]
    store.publish(tuned())
    assert chosen(rt) == ("heuristic", "matmul", "absent")
    rt.refresh()
    assert chosen(rt) == ("cache", "split_k", None)
    assert rt.plan(problem_fields(PROBLEM)) is rt.plan(PROBLEM)
    assert rt.stats() == {
        "hits": 1,
        "misses": 1,
        "fallbacks": 0,
        "timeouts": 0,
        "damaged": 0,
        "round_trips": 2,
        "plans": 1,
    }


def test_each_call_that_misses_is_noted_once(store, redis_url, redis_client):
    rt = runtime(redis_url)
    for _ in range(3):
        rt.matmul(A, B)
    rt.flush()
    assert [miss.calls for miss in most_called(redis_client, "cpu")] == [3]


def test_a_failure_after_its_lookup_was_evicted_leads_to_the_next_plan(monkeypatch):
    monkeypatch.setattr(executor, "MOST_LOOKUPS", 2)
    keep(tuned())
    rt = runtime()
    assert chosen(rt) == ("cache", "split_k", None)
    rt.prefetch([records.gemm(m) for m in (1, 2, 3)])
    rt._executor(None).give_up(rt.plan(PROBLEM), "it failed")
    assert chosen(rt) == ("cache", "transposed", None)


def test_prefetching_200_takes_one_round_trip(store, redis_url):
    problems = [records.gemm(m) for m in range(1, 201)]
    store.publish_many(tuned(problem=problem) for problem in problems[:150])
    rt = runtime(redis_url)
    assert rt.prefetch(problems) == 150
    assert [rt.plan(problem).source for problem in problems] == ["cache"] * 150 + ["heuristic"] * 50
    assert rt.stats()["round_trips"] == 1


@pytest.mark.parametrize(
    ("flaw", "limits"),
    [
        ({"workspace_bytes": 101}, {"workspace_limit": 100}),
        ({"deterministic": False}, {"deterministic": True}),
    ],
)
def test_the_first_plan_within_the_limits_is_taken(flaw, limits):
    keep(tuned(**flaw))
    assert chosen(runtime()) == ("cache", "split_k", None)
    assert chosen(runtime(**limits)) == ("cache", "transposed", None)
    keep(tuned("split_k", **flaw))
    assert chosen(runtime(**limits)) == ("heuristic", "matmul", "policy")


def test_a_plan_that_does_not_build_gives_way():
    keep(tuned("unheard_of", CudnnPlan(1), "transposed"))
    rt = runtime()
    assert chosen(rt) == ("cache", "transposed", None)
    assert rt.stats()["fallbacks"] == 2
    unknown, foreign = rt.plan(PROBLEM).failures
    assert unknown.startswith("NumPy unheard_of: ")
    assert foreign == "cuDNN engine 1: cuDNN engine 1 does not run on cpu"


def test_a_plan_that_does_not_launch_gives_way(monkeypatch):
    def refuse(*arguments):
        raise PlanError("refused")

    monkeypatch.setitem(cpu.ALGORITHMS, "refusing", refuse)
    keep(tuned("refusing"))
    rt = runtime()
    assert chosen(rt) == ("heuristic", "matmul", "failed")
    assert rt.plan(PROBLEM).failures == ("NumPy refusing: refused",)
    monkeypatch.setattr(cpu, "ALGORITHMS", {"refusing": refuse})
    with pytest.raises(PlanError, match="refused"):
        runtime().matmul(A, B)


def test_a_limit_that_nothing_fits_names_the_need():
    with pytest.raises(PlanError, match=r"in 0 bytes of workspace: raise workspace_limit to 24320"):
        runtime(workspace_limit=0).plan(replace(PLAIN, accumulate=True))


@pytest.mark.parametrize("fault", ["stop", "pause"])
def test_an_outage_gives_right_answers_and_one_warning_and_then_ends(redis_server, redis_client, fault):
    PlanStore(redis_client).publish(tuned())
    redis_client.save()
    getattr(redis_server, fault)()
    rt = runtime(redis_server.url)
    with pytest.warns(CacheWarning) as warned:
        assert chosen(rt) == ("heuristic", "matmul", "unreachable")
        assert rt.plan(records.gemm(9)).reason == "unreachable"
    assert len(warned) == 1
    redis_server.start() if fault == "stop" else redis_server.resume()
    eventually(lambda: rt.refresh() or chosen(rt)[0] == "cache")


def test_a_damaged_record_gives_the_right_answer(store, redis_url, redis_client):
    store.publish(tuned())
    redis_client.hset(keys.plans("cpu"), problem_key(PROBLEM), b"\x93\x01\x00\xc4\x01x")
    with pytest.warns(CacheWarning, match="damaged"):
        assert chosen(runtime(redis_url)) == ("heuristic", "matmul", "damaged")


def test_a_plan_is_never_used_on_another_target():
    keep(records.tuned(PROBLEM, records.H200, [NumpyPlan("split_k")]))
    assert chosen(runtime()) == ("heuristic", "matmul", "absent")


@pytest.mark.parametrize(
    ("setting", "source"),
    [
        ("all", "heuristic"),
        ("Conv, GEMM", "heuristic"),
        (problem_key(PROBLEM), "heuristic"),
        ("conv", "cache"),
        ("0", "cache"),
    ],
)
def test_pretune_disable(setting, source, monkeypatch):
    keep(tuned())
    monkeypatch.setenv("PRETUNE_DISABLE", setting)
    assert chosen(runtime())[0] == source


def test_a_mistyped_pretune_disable_disables_everything(monkeypatch):
    keep(tuned())
    monkeypatch.setenv("PRETUNE_DISABLE", "matmul")
    with pytest.warns(CacheWarning, match="'matmul'"):
        assert chosen(runtime()) == ("heuristic", "matmul", "disabled")


def test_memory_is_bounded_and_an_evicted_choice_comes_back_the_same(monkeypatch):
    monkeypatch.setattr(executor, "MOST_BUILT", 10)
    monkeypatch.setattr(executor, "MOST_LOOKUPS", 100)
    keep(tuned())
    rt = runtime()
    first = rt.plan(PROBLEM)
    keep(tuned("transposed"))
    for m in range(10, 60):
        rt.plan(Gemm(dtype="f32", m=m, n=2, k=2))
    assert rt.stats()["plans"] == 10
    assert rt.plan(PROBLEM) is not first and rt.plan(PROBLEM).plan == first.plan


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_its_own_connection(store, redis_url):
    store.publish_many([tuned(), tuned(problem=records.gemm(9))])
    rt = runtime(redis_url)
    rt.plan(records.gemm(9))
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(chosen(rt)[0] != "cache"))
    with rt._executor("cpu").launching:  # as if another thread were launching at that moment
        child.start()
    child.join(60)
    assert (child.exitcode, chosen(rt)[0]) == (0, "cache")


def test_a_runtime_loads_no_celery_and_a_producer_no_backend():
    def loaded_by(code):
        report = "; import sys; print(*sys.modules)"
        return subprocess.run(
            [sys.executable, "-c", code + report], capture_output=True, text=True, check=True
        ).stdout.split()

    assert not {"celery", "kombu", "redis", "cupy", "cudnn"} & set(loaded_by("import pretune; pretune.Runtime()"))
    assert not {"pretune.backends", "cuda"} & set(loaded_by("import pretune.producer.submit"))
