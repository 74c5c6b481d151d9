"""Which candidates are timed, by made-up times."""

import time
from types import SimpleNamespace

import pytest

from pretune.backends.interface import Traits
from pretune.ops import planner
from pretune.schema.gemm import Gemm
from pretune.schema.plan import KernelPlan, NumpyPlan, PyTorchPlan
from pretune.search.contract import SearchOptions
from pretune.search.explore import explore, queue_starts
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
