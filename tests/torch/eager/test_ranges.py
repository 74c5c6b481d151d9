"""Sizes that PyTorch poses only once."""

from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

import pretune.torch
from pretune.schema.between import covering
from pretune.torch.eager import override, payoff
from pretune.torch.eager.router import Router
from tests.support import records
from tests.support.pytorch import DEVICES, assert_same, recorded
from tests.support.ranges import made_up, resampled, tune_favouring
from tests.support.redis_server import eventually
from tests.support.tuning import keep


@pytest.mark.parametrize("device", DEVICES)
def test_each_new_size_of_a_known_family_is_served_at_its_first_call(device):
    torch.manual_seed(0)
    weight = torch.randn(301, 64, device=device, requires_grad=True)

    def step(tokens):
        x = torch.randn(tokens, 64, generator=torch.Generator().manual_seed(tokens)).to(device).requires_grad_()
        y = x @ weight.T
        return y, *torch.autograd.grad(y, (x, weight), y.detach())

    problems = recorded(device, lambda: [step(tokens) for tokens in (20, 21, 22, 60)])[1]
    spans = list(covering(problems))
    assert len(spans) == 3
    keep(*(tune_favouring(0 if device == "cuda" else "cpu", each, effort="quick") for each in spans))
    theirs = [step(tokens) for tokens in range(30, 40)]

    def served_in(function):
        before = pretune.torch.stats()["served"]
        return function(), pretune.torch.stats()["served"] - before

    pretune.torch.enable(device=device, wait=False, hand_back=False)
    eventually(lambda: served_in(lambda: step(25))[1] == 3)
    ours, served = served_in(lambda: [step(tokens) for tokens in range(30, 40)])
    assert served == 30
    assert_same(ours, theirs, 1e-4)


SLIGHT, GREAT = (replace(records.gemm(), n=n, k=16) for n in (24, 40))


@pytest.fixture
def waiting_for_the_host(monkeypatch):
    """A range that saves 10 us a call and one that saves a second, on a device that is always found idle.
    Whatever is timed takes a millisecond."""

    def slow_baselines(samples):
        return (replace(each, baseline=replace(each.baseline, time_us=1e6)) for each in samples)

    keep(resampled(made_up((2, 999, "matmul"), problem=GREAT), slow_baselines))
    keep(made_up((2, 999, "matmul"), problem=SLIGHT))
    monkeypatch.setattr(Router, "is_idle", lambda router, index: True)
    clock = SimpleNamespace(perf_counter=partial(next, count(0, 1e-3)))
    for module in (override, payoff):
        monkeypatch.setattr(module, "time", clock)


def served_of(problem, sizes):
    before = pretune.torch.stats()["served"]
    for rows in sizes:
        assert torch.equal(torch.ones(rows, 16) @ torch.ones(16, problem.n), torch.full((rows, problem.n), 16.0))
    return pretune.torch.stats()["served"] - before


def test_a_host_that_is_waited_for_builds_only_the_new_sizes_that_repay_it(waiting_for_the_host):
    pretune.torch.enable(device="cpu")
    assert served_of(GREAT, range(100, 140)) == 40
    assert served_of(SLIGHT, range(100, 120)) == 2
    assert served_of(GREAT, range(140, 900)) == 760
    assert pretune.torch.stats() == {"served": 802, "passed": 18, "missed": 0, "handed_back": []}


def test_new_sizes_are_not_put_off_where_the_kernels_must_not_change(waiting_for_the_host):
    pretune.torch.enable(device="cpu", hand_back=False)
    assert served_of(SLIGHT, range(100, 160)) == 60
    pretune.torch.enable(device="cpu")
    assert served_of(SLIGHT, range(100, 160)) < 30
    torch.use_deterministic_algorithms(True)
    try:
        assert served_of(SLIGHT, range(160, 220)) == 60
    finally:
        torch.use_deterministic_algorithms(False)


def test_new_sizes_are_all_served_while_the_device_is_busy(waiting_for_the_host, monkeypatch):
    monkeypatch.setattr(Router, "is_idle", lambda router, index: False)
    pretune.torch.enable(device="cpu")
    assert served_of(SLIGHT, range(100, 800)) == 700


def test_an_operator_whose_new_sizes_never_repay_is_handed_back_soon(waiting_for_the_host, capsys):
    pretune.torch.enable(device="cpu")
    served_of(SLIGHT, range(100, 700))
    pretune.torch.disable()
    assert "handed back to PyTorch: mm (the program waits for the host)" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_size_that_was_put_off_is_served_in_a_graph(monkeypatch):
    weight = torch.randn(301, 64, device="cuda")
    inputs = [torch.randn(tokens, 64, device="cuda") for tokens in range(20, 60)]
    (wanted,) = covering(recorded("cuda", lambda: [x @ weight.T for x in inputs])[1])
    keep(tune_favouring(0, wanted, effort="quick"))
    monkeypatch.setattr(Router, "is_idle", lambda router, index: True)
    pretune.torch.enable()
    theirs = [x @ weight.T for x in inputs][-1]
    before, graph = pretune.torch.stats(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ours = inputs[-1] @ weight.T
    graph.replay()
    assert before["passed"] > 0 and pretune.torch.stats()["served"] == before["served"] + 1
    assert_same(ours, theirs, 1e-4)
