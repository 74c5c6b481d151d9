"""Sizes that PyTorch poses only once."""

import pytest
import torch
from msgspec.structs import replace

import pretune.torch
from pretune.schema.between import covering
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
def two_ranges():
    """One saves 10 us a call, and the other a second."""

    def slow_baselines(samples):
        return (replace(each, baseline=replace(each.baseline, time_us=1e6)) for each in samples)

    keep(resampled(made_up((2, 999, "matmul"), problem=GREAT), slow_baselines))
    keep(made_up((2, 999, "matmul"), problem=SLIGHT))


def served_of(problem, sizes):
    before = pretune.torch.stats()["served"]
    for rows in sizes:
        assert torch.equal(torch.ones(rows, 16) @ torch.ones(16, problem.n), torch.full((rows, problem.n), 16.0))
    return pretune.torch.stats()["served"] - before


def test_a_new_size_is_built_once_its_calls_have_forgone_as_much_as_that_takes(two_ranges):
    pretune.torch.enable(device="cpu")
    assert served_of(GREAT, range(100, 140)) == 40
    assert served_of(SLIGHT, range(100, 120)) == 0
    assert served_of(SLIGHT, [200] * 60) == 11
    assert pretune.torch.stats() == {"served": 51, "passed": 69, "missed": 0, "handed_back": []}


def test_every_size_is_built_at_once_where_the_kernels_must_not_change(two_ranges):
    pretune.torch.enable(device="cpu", hand_back=False)
    assert served_of(SLIGHT, range(100, 160)) == 60
    pretune.torch.enable(device="cpu")
    torch.use_deterministic_algorithms(True)
    assert served_of(SLIGHT, range(100, 200)) == 100


def test_an_operator_whose_new_sizes_never_repay_is_handed_back_soon(two_ranges):
    pretune.torch.enable(device="cpu")
    served_of(SLIGHT, range(100, 200))
    assert pretune.torch.stats() == {"served": 0, "passed": 64, "missed": 0, "handed_back": ["mm"]}
