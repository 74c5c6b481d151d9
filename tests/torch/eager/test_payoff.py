"""When an override pays, and when a launch may be recorded."""

import pytest
import torch

import pretune.torch
from pretune.schema.errors import BadInput
from pretune.torch import control
from pretune.torch.eager.payoff import Ledger, SharedSamples, Window, gain_us


def test_a_slower_host_needs_a_larger_saving():
    assert gain_us(1000, served=50, passed=50, idle_share=0.1, call_us=20) > 0
    assert gain_us(1000, served=50, passed=50, idle_share=0.1, call_us=100) <= 0


def test_an_operator_that_finds_the_gpu_busy_answers_for_what_the_others_find():
    shared = SharedSamples()
    Window(shared).add(50, idle=True, replayed=False)  # before the two below began
    forward, backward = Window(shared), Window(shared)
    for _ in range(16):
        backward.add(50, idle=False, replayed=False)
    assert backward.gain_us(1000, 100, 156) > 0 and backward.idle_share == 0
    for _ in range(16):
        forward.add(50, idle=True, replayed=False)
    assert backward.gain_us(1000, 100, 156) <= 0 and backward.idle_share == 0.5


def test_spared_builds_pay_for_losses_until_they_are_used_up():
    ledger = Ledger(SharedSamples())
    ledger.credit_us = 1000
    assert ledger.charge(50, calls=10) == float("inf") and ledger.credit_us == 1000
    assert ledger.charge(-200, calls=10) == 40
    assert ledger.charge(-900, calls=10) == float("inf") and ledger.credit_us == 0


@pytest.mark.gpu
def test_idleness_is_that_of_the_current_stream():
    side, a = torch.cuda.Stream(), torch.ones(8, 8, device="cuda")
    pretune.torch.enable()
    a @ a
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1 << 30)
        assert not control.current.router.is_idle(0)
    assert control.current.router.is_idle(0)
    side.synchronize()
    with torch.cuda.stream(side):
        assert control.current.router.is_idle(0)


def test_a_mistyped_replay_is_refused():
    with pytest.raises(BadInput, match=r"replay.*auto"):
        pretune.torch.enable(device="cpu", replay="sometimes")
