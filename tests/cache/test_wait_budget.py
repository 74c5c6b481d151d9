"""How a runtime's wait is spent, on an invented clock."""

from types import SimpleNamespace

import pytest

from pretune.cache import wait_budget


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, load=0.0)
    monkeypatch.setattr(wait_budget, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(wait_budget.os, "getloadavg", lambda: (clock.load, 0, 0))
    return clock


def wait_out(clock, *, oversleep_s=0.0, bytes_a_tick=0, until_s=100):
    """Wait on a server that is silent, or sends so many bytes each millisecond, until the budget is spent."""

    def attempt(timeout_s):
        clock.now += (0.001 if bytes_a_tick else timeout_s) + oversleep_s
        return bytes_a_tick

    budget = wait_budget.WaitBudget(0.08)
    try:
        while clock.now < until_s:
            budget.wait(attempt)
            budget.received(bytes_a_tick)
    except TimeoutError:
        pass
    return clock.now


@pytest.mark.parametrize("bytes_a_tick", [0, 1, 1000])
def test_silence_and_a_trickle_end_at_the_limit(clock, bytes_a_tick):
    assert wait_out(clock, bytes_a_tick=bytes_a_tick) == pytest.approx(0.08, abs=0.006)


def test_a_brisk_long_reply_is_not_cut_off(clock):
    assert wait_out(clock, bytes_a_tick=100_000, until_s=1) >= 1


def test_time_without_a_core_is_not_the_servers_fault(clock):
    assert wait_out(clock, oversleep_s=1) >= 4


def test_an_overloaded_machine_waits_longer_but_not_for_ever(clock):
    clock.load = 1e6
    assert wait_out(clock) == pytest.approx(3.08, abs=0.03)
