"""Which candidates are timed, by made-up times."""

import time
from concurrent.futures import Future
from threading import Timer
from types import SimpleNamespace

import pytest

from pretune.backends.interface import Traits
from pretune.ops import planner
from pretune.schema.gemm import Gemm
from pretune.schema.plan import Composite, Inner, KernelPlan, NumpyPlan, PyTorchPlan
from pretune.search.contract import SearchOptions
from pretune.search.explore import EFFORT_TIMES, EffortTimes, explore, queue_starts
from pretune.search.measure.arena import Arena
from pretune.search.screen import Screen
from tests.support.tuning import profiler_on

FIRST, LATER, STORED, REWRITE = map(NumpyPlan, ("first", "later", "stored", "rewrite"))
OURS, OURS_TOO = map(KernelPlan, ("ours", "ours too"))
PYTORCHS = PyTorchPlan("efficient")


@pytest.mark.parametrize(
    ("ours_us", "effort", "m", "spared"),
    [
        (30, "quick", 256, {LATER, REWRITE}),
        (30, "standard", 1, {LATER, REWRITE}),
        (30, "standard", 256, {LATER}),
        (40, "standard", 1, set()),
        (30, "exhaustive", 1, set()),
    ],
)
def test_the_librarys_later_choices_are_spared_where_our_kernel_is_far_ahead(ours_us, effort, m, spared, monkeypatch):
    times_us = {FIRST: 100, LATER: 20e6, STORED: 90, OURS: ours_us, OURS_TOO: 50, REWRITE: 20, PYTORCHS: 95}
    monkeypatch.setattr(planner, "precompile", lambda *_: [])
    monkeypatch.setattr(
        planner, "build", lambda _, __, plan: SimpleNamespace(workspace_bytes=0, traits=Traits, us=times_us[plan])
    )
    monkeypatch.setattr(Screen, "_median_us", lambda _, built, __: built.us)
    space = SimpleNamespace(
        everything=lambda _: (),
        moves=lambda *_: iter(()),
        rewritten=lambda _: [REWRITE],
        listed=lambda _: [FIRST, LATER, OURS, OURS_TOO, PYTORCHS],
    )
    with Arena(profiler_on("cpu"), Gemm(dtype="f32", m=m, n=256, k=256)) as arena:
        screen = Screen(arena, SearchOptions(), lambda step: None)
        screen.offer(FIRST)
        screen.queue(STORED)
        explore(screen, space, [STORED], queue_starts(screen, space, effort), effort, time.monotonic(), 0, 0)
    assert set(times_us) - set(screen.timed) == spared


@pytest.mark.parametrize("by_the_library", [False, True])
def test_a_rewrite_is_awaited_while_the_compilers_of_its_steps_start(by_the_library, monkeypatch):
    problem, compiling = Gemm(dtype="f32", m=256, n=256, k=256), Future()
    rewrite = Composite("pad", (), (Inner(problem, FIRST),))
    monkeypatch.setattr(planner, "precompile", lambda _, __, plan: [compiling] * (plan is rewrite))
    monkeypatch.setattr(planner, "build", lambda *_: SimpleNamespace(workspace_bytes=0, traits=Traits))
    monkeypatch.setattr(Screen, "_median_us", lambda *_: 100)
    monkeypatch.setattr("pretune.search.explore.is_library_compiled", lambda *_: by_the_library)
    monkeypatch.setitem(EFFORT_TIMES, "standard", EffortTimes(1e-3, 1e-3))
    space = SimpleNamespace(moves=lambda *_: iter(()), rewritten=lambda _: [rewrite], listed=lambda _: [FIRST])
    with Arena(profiler_on("cpu"), problem) as arena:
        screen = Screen(arena, SearchOptions(), lambda step: None)
        screen.offer(FIRST)
        if not by_the_library:
            Timer(0.3, compiling.set_result, [b""]).start()
        explore(screen, space, [], queue_starts(screen, space, "standard"), "standard", time.monotonic(), 0, 0)
    assert (rewrite in screen.timed) != by_the_library
