"""Sizes that PyTorch poses only once."""

import pytest
import torch

import pretune.torch
from pretune.schema.between import covering
from tests.support.pytorch import DEVICES, assert_same, recorded
from tests.support.ranges import tune_favouring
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

    pretune.torch.enable(device=device, wait=False)
    eventually(lambda: served_in(lambda: step(25))[1] == 3)
    ours, served = served_in(lambda: [step(tokens) for tokens in range(30, 40)])
    assert served == 30
    assert_same(ours, theirs, 1e-4)
