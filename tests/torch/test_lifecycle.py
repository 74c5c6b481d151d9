"""Enabling, handing back, not waiting and comparing."""

import threading

import pytest
import torch
from msgspec.structs import replace

import pretune.torch
from pretune import CacheWarning, Gemm, problem_key
from pretune.cache.misses import most_called
from pretune.cache.plans import PlanStore
from pretune.torch import control
from pretune.torch.eager import installation, override
from pretune.torch.eager.payoff import Ledger, gain_us
from tests.support.pytorch import DEVICES, winners
from tests.support.redis_server import eventually
from tests.support.tuning import keep

A = torch.ones(16, 16)
SQUARE = Gemm(dtype="f32", m=16, n=16, k=16)


def multiply(times=1):
    for _ in range(times):
        assert (A @ A)[0, 0] == 16
    return pretune.torch.stats()


@pytest.mark.slow
def test_disable_restores_everything_and_prints_one_line(capsys):
    before = {name: torch._C._dispatch_dump(f"aten::{name}") for name in ("mm", "addmm.out", "convolution")}
    keep(*winners("cpu", [SQUARE]))
    pretune.torch.enable(device="cpu", list_plans=True)
    assert torch._C._dispatch_dump("aten::mm") != before["mm"]
    multiply(3)
    A[:8] @ A
    pretune.torch.disable()
    assert {name: torch._C._dispatch_dump(f"aten::{name}") for name in before} == before
    listed, line = capsys.readouterr().err.splitlines()
    assert problem_key(SQUARE) in listed and "3 calls" in listed
    assert line == "pretune: 3 calls served, 0 passed through, 1 missed; about 0.030 ms of GPU time saved"


def test_a_plan_that_is_no_better_is_not_served():
    keep(*winners("cpu", [SQUARE], time_us=19.9))
    pretune.torch.enable(device="cpu")
    assert multiply() == {"served": 0, "passed": 1, "missed": 0, "handed_back": []}


@pytest.mark.parametrize("host_bound", [False, True])
def test_a_plan_that_saves_compiling_is_served_until_it_has_cost_the_host_as_much(host_bound, monkeypatch):
    monkeypatch.setattr(Ledger, "gain_us", lambda ledger, window, served, *_: -1000 * served * host_bound)
    (tuned,) = winners("cpu", [SQUARE], time_us=20.0)
    keep(replace(tuned, record=replace(tuned.record, baseline=replace(tuned.record.baseline, compiled=True))))
    pretune.torch.enable(device="cpu")
    assert multiply(1000) == {"served": 1000, "passed": 0, "missed": 0, "handed_back": []}
    assert multiply(700)["handed_back"] == ["mm"] * host_bound


def test_more_sizes_of_what_was_missed_do_not_put_off_handing_back():
    pretune.torch.enable(device="cpu")
    for rows in range(2, 700):
        torch.ones(rows, 16) @ A
    assert pretune.torch.stats()["handed_back"] == ["mm"]


@pytest.mark.parametrize("disabled", ["gemm", problem_key(SQUARE)[:6], "1"])
def test_pretune_disable(disabled, monkeypatch):
    keep(*winners("cpu", [SQUARE]))
    monkeypatch.setenv("PRETUNE_DISABLE", disabled)
    pretune.torch.enable(device="cpu")
    assert multiply()["served"] == multiply()["missed"] == 0


def test_another_pytorch_is_passed_through_with_a_warning(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.4.1+cu121")
    with pytest.warns(CacheWarning, match=r"2\.4\.1.* is not supported, only 2\.11 to 2\.14"):
        pretune.torch.enable(device="cpu")
    assert control.current is None


def test_what_pays_depends_on_who_is_waiting():
    assert gain_us(saved_us=500, served=10, passed=200, idle_share=0.0) > 0
    assert gain_us(saved_us=500, served=10, passed=200, idle_share=0.6) <= 0
    assert gain_us(saved_us=50_000, served=10, passed=200, idle_share=0.6) > 0
    assert gain_us(saved_us=0, served=0, passed=200, idle_share=0.0) <= 0


def test_an_operator_that_does_not_pay_is_handed_back_and_its_misses_are_still_found(
    redis_url, redis_client, monkeypatch
):
    monkeypatch.setattr(installation, "TICK_S", 0.02)
    monkeypatch.setattr(installation, "FIRST_REST_S", 1.0)
    pretune.torch.enable(redis_url, device="cpu")
    stats = multiply(1000)
    assert stats["handed_back"] == ["mm"] and stats["missed"] < 600

    def misses():
        A[:8] @ A  # a shape that comes only after the operator was handed back
        return {miss.problem.m: miss.calls for miss in most_called(redis_client, "cpu", 10)}

    eventually(lambda: misses().keys() == {8, 16})
    assert misses()[16] >= stats["missed"]


def test_an_operator_that_pays_stays():
    keep(*winners("cpu", [SQUARE]))
    pretune.torch.enable(device="cpu")
    assert multiply(1000) == {"served": 1000, "passed": 0, "missed": 0, "handed_back": []}


def test_nothing_is_handed_back_while_other_threads_call():
    pretune.torch.enable(device="cpu")
    thread = threading.Thread(target=multiply, args=(1000,))
    thread.start()
    thread.join()
    assert pretune.torch.stats()["handed_back"] == []


def test_endless_new_shapes_stay_bounded(monkeypatch):
    monkeypatch.setattr(override, "MOST_ROUTES", 20)
    pretune.torch.enable(device="cpu", hand_back=False)
    for rows in range(1, 200):
        torch.ones(rows, 16) @ A
    assert max(len(each.routes) for each in control.current.overrides) == 20
    assert pretune.torch.stats()["missed"] == 199


def test_without_waiting_a_silent_redis_costs_nothing_and_plans_arrive_later(redis_server, redis_client, monkeypatch):
    monkeypatch.setattr(installation, "TICK_S", 0.02)
    pretune.torch.enable(redis_server.url, device="cpu", wait=False, hand_back=False)
    with redis_server.paused():
        assert multiply(3)["served"] == 0  # a call that waited would have timed out, and warned
    eventually(lambda: multiply()["missed"])
    PlanStore(redis_client).publish(*winners("cpu", [SQUARE]))
    eventually(lambda: multiply()["served"])


def test_prefetching_takes_one_round_trip(redis_url, redis_client):
    wanted = [Gemm(dtype="f32", m=rows, n=16, k=16) for rows in range(2, 17)]
    PlanStore(redis_client).publish_many(winners("cpu", wanted))
    pretune.torch.enable(redis_url, device="cpu", prefetch=wanted)
    for problem in wanted:
        A[: problem.m] @ A
    assert pretune.torch.stats()["served"] == 15
    assert control.current.router.executors[-1].source.stats()["round_trips"] == 1


@pytest.mark.parametrize("device", DEVICES)
def test_compare_runs_the_step_both_ways(device):
    square = A.to(device)
    keep(*winners(device, [SQUARE]))
    pretune.torch.enable(device=device)
    result = pretune.torch.compare(lambda: square @ square, rounds=2, steps=3, warmup=1)
    assert pretune.torch.stats()["served"] == 1 + 2 * (1 + 3)
    assert (result.on_peak_bytes > 0) == (device == "cuda")
    assert f"speedup {result.speedup:.3f}" in str(result)
