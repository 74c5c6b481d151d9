"""When an override pays, and when a launch may be recorded."""

import subprocess
import sys

import pytest
import torch

import pretune.torch
from pretune.schema.errors import BadInput
from pretune.torch.internals import stream_is_idle
from pretune.torch.payoff import Pulse, Window, pays


def test_a_slower_host_needs_a_larger_saving():
    assert pays(1000, served=50, passed=50, idle_share=0.1, call_us=20)
    assert not pays(1000, served=50, passed=50, idle_share=0.1, call_us=100)


@pytest.mark.parametrize(
    ("idle", "saved_us", "paid", "wants_replays"),
    [(0, 4000, True, False), (4, 4000, False, True), (4, 0, False, False), (16, 4000, False, False)],
)
def test_replays_are_wanted_only_where_they_let_better_plans_pay(idle, saved_us, paid, wants_replays):
    window = Window(Pulse())
    for sample in range(16):
        window.add(50, idle=sample < idle, replayed=False)
    assert (window.paid(saved_us, 100, 156), window.wants_replays(saved_us, 256)) == (paid, wants_replays)


def test_an_operator_that_finds_the_gpu_busy_answers_for_what_the_others_find():
    pulse = Pulse()
    Window(pulse).add(50, idle=True, replayed=False)  # before the two below began
    forward, backward = Window(pulse), Window(pulse)
    for _ in range(16):
        backward.add(50, idle=False, replayed=False)
    assert backward.paid(1000, 100, 156) and backward.idle_share == 0
    for _ in range(16):
        forward.add(50, idle=True, replayed=False)
    assert not backward.paid(1000, 100, 156) and backward.idle_share == 0.5


@pytest.mark.gpu
def test_idleness_is_that_of_the_current_stream():
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1 << 30)
        assert not stream_is_idle()
    assert stream_is_idle()
    side.synchronize()
    with torch.cuda.stream(side):
        assert stream_is_idle()


def test_only_threads_known_to_leave_the_gpu_alone_allow_a_recording():
    """In a process of its own, because the test runner may have threads."""
    code = """
import threading, torch, pretune.torch
from pretune.torch.threads import none_can_synchronize

pretune.torch.enable(device="cpu", wait=False)
torch.ones(4, 4) @ torch.ones(4, 4)
batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
next(batches)
assert threading.active_count() >= 4 and none_can_synchronize()

done, seen = threading.Event(), []
thread = threading.Thread(target=lambda: (seen.append(none_can_synchronize()), done.wait()), daemon=True)
thread.start()
assert not none_can_synchronize()
done.set()
thread.join()
assert seen == [False] and none_can_synchronize()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_mistyped_replay_is_refused():
    with pytest.raises(BadInput, match=r"replay.*auto"):
        pretune.torch.enable(device="cpu", replay="sometimes")
