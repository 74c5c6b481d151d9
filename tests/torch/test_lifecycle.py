"""Enabling, handing back, not waiting and comparing."""

import threading

import pytest
import torch
from msgspec.structs import replace

import pretune.torch
from pretune import BadInput, CacheWarning, Gemm, problem_key
from pretune.cache.plans import PlanStore
from pretune.schema.errors import PretuneError
from pretune.torch import control, installation
from pretune.torch.eager import hand_back
from pretune.torch.sites import site
from pretune.torch.sites.site import Site
from tests.support.pytorch import DEVICES, recorded, through_gates_alone, winners
from tests.support.records import tuned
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


def keep_square(time_us, baseline_us, problem=SQUARE, **baseline):
    (tuned,) = winners("cpu", [problem], time_us=time_us)
    times = {"time_us": baseline_us, "flushed_us": 2 * baseline_us}
    keep(replace(tuned, record=replace(tuned.record, baseline=replace(tuned.record.baseline, **times, **baseline))))


def test_a_plan_that_only_saves_compiling_at_a_fixed_size_keeps_no_override():
    keep_square(20.0, 20.0, compiled=True, build_us=10**6)
    pretune.torch.enable(device="cpu")
    assert multiply(3000)["served"] == 2 * hand_back.PERIOD_CALLS


@pytest.mark.parametrize(("gpu_us", "served"), [(20.0, 0), (100.0, 3)])
def test_a_layer_takes_such_a_plan_if_the_host_has_time_to_spare(gpu_us, served):
    layer = torch.nn.Linear(16, 16, bias=False).requires_grad_(False)
    keep_square(gpu_us, gpu_us, *recorded("cpu", lambda: layer(A))[1], compiled=True, build_us=10**5)
    pretune.torch.enable(device="cpu")
    through_gates_alone()
    for _ in range(3):
        layer(A)
    assert pretune.torch.stats()["served"] == served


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


def test_a_mistyped_replay_is_refused():
    with pytest.raises(BadInput, match=r"replay.*auto"):
        pretune.torch.enable(device="cpu", replay="sometimes")


@pytest.mark.parametrize(
    ("time_us", "baseline_us", "stays"), [(10, 40, False), (10, 70, True), (285, 300, False), (570, 600, True)]
)
def test_an_operator_stays_if_it_saves_far_more_than_it_can_cost(time_us, baseline_us, stays, capsys):
    keep_square(time_us, baseline_us)
    pretune.torch.enable(device="cpu")
    assert multiply(3000)["served"] == (3000 if stays else 2 * hand_back.PERIOD_CALLS)
    pretune.torch.disable()
    assert ("handed back to PyTorch: mm (its plans save too little)" in capsys.readouterr().err) != stays


def test_in_training_an_operator_is_judged_as_the_third_step_begins():
    before, weight = torch._C._dispatch_dump("aten::mm"), A.clone().requires_grad_()
    pretune.torch.enable(device="cpu")
    for _ in range(5):
        (A @ weight).sum().backward()
    assert pretune.torch.stats() == {"served": 0, "passed": 0, "missed": 5, "handed_back": ["mm"]}
    assert torch._C._dispatch_dump("aten::mm") == before


def test_while_other_threads_call_an_override_stays_in_the_table_and_serves_the_same_calls():
    keep_square(10, 20)
    pretune.torch.enable(device="cpu")
    table = torch._C._dispatch_dump("aten::mm")
    thread = threading.Thread(target=multiply, args=(3000,))
    thread.start()
    thread.join()
    assert multiply() == {"served": 2 * hand_back.PERIOD_CALLS, "passed": 0, "missed": 0, "handed_back": ["mm"]}
    assert torch._C._dispatch_dump("aten::mm") == table


@pytest.mark.parametrize("overridden", [True, False])
def test_a_site_serves_and_counts_each_call_once_with_or_without_the_override(overridden):
    keep(*winners("cpu", [SQUARE]))
    pretune.torch.enable(device="cpu")
    for override in control.current.overrides:
        override.register(on=overridden)
    tuned, untuned = (Site(control.current.operators["mm"], torch.mm) for _ in range(2))
    for _ in range(2):
        assert tuned.call(A, A, out=torch.empty(16, 16)).eq(16).all() and untuned.call(A[:8], A).eq(16).all()
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert tuned.call(A, A, out=torch.empty(16, 16)).eq(16).all()
    assert pretune.torch.stats() == {"served": 2, "passed": 0, "missed": 3, "handed_back": []}


def test_endless_new_shapes_stay_bounded(monkeypatch):
    monkeypatch.setattr(site, "MOST_ROUTES", 20)
    pretune.torch.enable(device="cpu", hand_back=False)
    for rows in range(1, 200):
        torch.ones(rows, 16) @ A
    assert max(len(each.routes) for each in control.current.operators.values()) == 20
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


def test_refresh_takes_up_new_plans_and_keeps_the_counts(capsys):
    pretune.torch.enable(device="cpu")
    multiply()
    keep(*winners("cpu", [SQUARE]))
    assert multiply()["missed"] == 2
    pretune.torch.refresh()
    assert multiply() == {"served": 1, "passed": 0, "missed": 2, "handed_back": []} and not capsys.readouterr().err


@pytest.mark.slow
def test_tuning_a_models_problems_uses_enables_device_and_ends_the_misses(monkeypatch):
    monkeypatch.delenv("PRETUNE_BASELINE")
    model = torch.nn.Linear(16, 16, bias=False)
    pretune.torch.enable(device="cpu")
    model(A)
    pretune.torch.problems(model, A).tune(effort="quick")
    model(A)
    counts = pretune.torch.stats()
    assert (counts["missed"], counts["served"] + counts["passed"]) == (1, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_strict_raises_for_a_cache_that_is_unreadable_empty_or_another_targets(device, tmp_path):
    torch.ones(1, device=device)  # once CUDA has started, `enable` itself checks the target
    with pytest.raises(PretuneError, match="cannot read the plans"):
        pretune.torch.enable(f"unix://{tmp_path}/absent.sock", device=device, strict=True)
    with pytest.raises(PretuneError, match="there are no plans in"):
        pretune.torch.enable(device=device, strict=True)
    keep(tuned(SQUARE, "other-sm90x1-cu13-cudnn9.0.0-lt13.0.0"))
    with pytest.raises(PretuneError, match="only for other-sm90"):
        pretune.torch.enable(device=device, strict=True)
    keep(*winners(device, [SQUARE]))
    pretune.torch.enable(device=device, strict=True)
    assert control.current
