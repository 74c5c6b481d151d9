"""Run PyTorch code with a plan really served for every problem that it poses."""

import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from torch.utils import _pytree as pytree

import pretune.torch
from pretune.ops import planner
from pretune.ops.table import open_backend
from pretune.programs.recording import collect
from pretune.runtime import replays
from pretune.schema.record import Policy
from pretune.torch import control
from pretune.torch.measure.recording import Recorder
from tests.support import records
from tests.support.forced_plans import forced
from tests.support.tuning import keep

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu, id="gpu")]
_backend = cache(open_backend)


def recorded(device, function):
    """What the function returns under PyTorch's own kernels, and the problems that it poses, with counts."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(control, "recorder", Recorder(Path(folder)).counter)
        pretune.torch.enable(device=device)
        try:
            result = function()
        finally:
            pretune.torch.disable()
        return result, dict(collect(Path(folder)).calls)


def winners(device, problems, time_us=10.0, pytorch_us=20.0):
    """Real plans with made-up times: the heuristic's is 20 us."""
    baseline = replace(records.BASELINE, time_us=pytorch_us, flushed_us=pytorch_us + 1)
    backend, policy = _backend(0 if device == "cuda" else "cpu"), Policy(deterministic=True, full_precision=True)
    with backend.building():
        plans = {problem: next(planner.defaults(backend, problem, policy)).plan for problem in problems}
    return [records.tuned(it, backend.target.id, [plan], time_us, baseline=baseline) for it, plan in plans.items()]


@contextmanager
def serving(device, function, wanted=lambda problem: True):
    """Enabled, with any plan for each wanted problem of the function. Gives PyTorch's own result of it."""
    theirs, problems = recorded(device, function)
    keep(*(forced(device, problem) for problem in problems if wanted(problem)))
    pretune.torch.enable(device=device, hand_back=False)
    try:
        yield theirs
    finally:
        pretune.torch.disable()


def through_gates_alone():
    """Take the overrides out, so that whatever is served from now on has passed a gate."""
    for override in control.current.overrides:
        override.register(on=False)


def check_calls(device, function, served, tolerance=1e-4, wanted=lambda problem: True):
    """Assert that so many calls are served, with PyTorch's results."""
    with serving(device, function, wanted) as theirs:
        ours = function()
    assert pretune.torch.stats()["served"] == served
    assert_same(ours, theirs, tolerance)
    return ours


def check_served(device, function, tolerance=1e-4, *, declined=0, values=None):
    """Assert that served results are PyTorch's, in shape, strides, dtype and, unless given, values. Returns the
    problems."""
    theirs, problems = recorded(device, function)
    for result, right in zip(pytree.tree_leaves(theirs), pytree.tree_leaves(values), strict=True) if values else ():
        result.detach().copy_(right.detach())
    keep(*winners(device, problems))
    pretune.torch.enable(device=device, hand_back=False)
    try:
        ours = function()
    finally:
        pretune.torch.disable()
    stats = pretune.torch.stats()
    assert stats["served"] > 0 and stats["missed"] == 0, stats
    assert declined is None or stats["passed"] == declined, stats
    assert_same(ours, theirs, tolerance)
    if device == "cuda":
        with replaying_at_once() as counts:
            assert_same(function(), theirs, tolerance)
            assert counts()[0] > 0
    return problems


@contextmanager
def replaying_at_once():
    """Enabled, with each launch recorded the first time that it comes. Gives the counts of replays and recordings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replays, "SIGHTINGS", 1)
        patch.setattr(replays, "REST", 0)
        pretune.torch.enable(hand_back=False, replay="always")
        try:
            yield control.current.router.replay_counts
        finally:
            pretune.torch.disable()


def assert_same(ours, theirs, tolerance):
    for mine, right in zip(pytree.tree_leaves(ours), pytree.tree_leaves(theirs), strict=True):
        assert (mine is None) == (right is None)
        if right is not None:
            found, wanted = mine.detach().cpu(), right.detach().cpu()  # each wait for a shared GPU is long
            scale = float(wanted.double().abs().mean().nan_to_num()) + 1e-3
            torch.testing.assert_close(found, wanted, rtol=tolerance, atol=4 * tolerance * scale, equal_nan=True)
            assert mine.device == right.device
            assert all(n == 1 or a == b for n, a, b in zip(right.shape, mine.stride(), right.stride(), strict=True))


def attention_kernels(function):
    """The back ends of PyTorch's that the function calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        function()
    names = {event.name for event in profile.events()}
    return {name for name in ("cudnn", "flash", "efficient") if f"aten::_scaled_dot_product_{name}_attention" in names}
