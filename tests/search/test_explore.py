"""Which candidates are timed, by made-up times."""

import time
from types import SimpleNamespace

import pytest

from pretune.backends import planner
from pretune.schema.plan import KernelPlan, NumpyPlan
from pretune.search.contract import SearchOptions
from pretune.search.explore import explore
from pretune.search.measure.arena import Arena
from pretune.search.screen import Screen
from tests.support.records import gemm
from tests.support.tuning import profiler_on

FIRST, LATER, STORED = map(NumpyPlan, ("first", "later", "stored"))
OURS, OURS_TOO = map(KernelPlan, ("ours", "ours too"))


@pytest.mark.parametrize(
    ("ours_us", "effort", "spared"),
    [(30, "quick", True), (30, "standard", True), (40, "standard", False), (30, "exhaustive", False)],
)
def test_the_librarys_later_choices_are_spared_where_our_kernel_is_far_ahead(ours_us, effort, spared, monkeypatch):
    times_us = {FIRST: 100, LATER: 20e6, STORED: 90, OURS: ours_us, OURS_TOO: 50}
    monkeypatch.setattr(planner, "precompile", lambda *_: [])
    monkeypatch.setattr(planner, "build", lambda _, __, plan: SimpleNamespace(workspace_bytes=0, us=times_us[plan]))
    monkeypatch.setattr(Screen, "_median_us", lambda _, built, __: built.us)
    space = SimpleNamespace(everything=lambda _: (), moves=lambda *_: iter(()))
    with Arena(profiler_on("cpu"), gemm()) as arena:
        screen = Screen(arena, SearchOptions(), lambda step: None)
        screen.offer(FIRST)
        for plan in times_us:
            screen.queue(plan)
        explore(screen, space, [STORED], [FIRST, LATER, OURS, OURS_TOO], effort, time.monotonic(), 0, 0)
    assert set(times_us) - set(screen.timed) == ({LATER} if spared else set())
