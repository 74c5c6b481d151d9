"""Decide which candidates to time, within the effort's time."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from pretune.schema.plan import Plan
from pretune.schema.record import Effort
from pretune.worker.screen import Screen
from pretune.worker.space import Space, family_of


class Budget(NamedTuple):
    """Seconds from the search's start. The libraries' lists are timed whole, however long that takes."""

    moves_s: float
    unlisted_s: float = 0.0


BUDGETS: dict[Effort, Budget] = {"quick": Budget(0.0), "standard": Budget(2.2), "exhaustive": Budget(60.0, 40.0)}
_LISTS_S = 120.0  # a compiler that never answers must not hold the job
_LEAST_SHARE = 0.3  # of the effort's time is left for moves even after slow lists
_MOST_BACKLOG = 24
_HOPELESS = 2.0
_MOVES_AT_ONCE = 6


def explore(screen: Screen, space: Space, effort: Effort, started: float) -> None:
    problem, scale = screen.arena.problem, screen.arena.rig.time_scale
    moves_s, unlisted_s = (seconds * scale for seconds in BUDGETS[effort])
    screen.idle()
    listed = space.listed(problem)
    rewritten = list(space.rewritten(problem)) if moves_s or not listed else []
    for plan in (*listed, *rewritten):
        screen.queue(plan)
    screen.time_compiled(listed)
    screen.idle()
    for plan in space.everything(problem) if unlisted_s else ():
        if time.monotonic() > started + unlisted_s:
            break
        screen.offer(plan)
    deadline = max(started + moves_s, time.monotonic() + _LEAST_SHARE * moves_s)
    _climb(screen, space, deadline, moves_s)
    required = listed or rewritten[:1]
    while screen.wait_for(required, started + _LISTS_S):
        screen.time_compiled(required)
    screen.abandon_backlog()


def _climb(screen: Screen, space: Space, deadline: float, budget_s: float) -> None:
    """Try moves from the best plan that has any left. A family pays for the time it has had, so others get a turn."""
    moves: dict[Plan, Iterator[Plan]] = {}
    families: dict[Plan, Hashable] = {}
    exhausted: set[Plan] = set()
    spent_s: defaultdict[Hashable, float] = defaultdict(float)
    while time.monotonic() < deadline:
        screen.time_compiled(until=deadline)
        leaders = screen.leaders()
        hopeful = [c for c in leaders if c.plan not in exhausted and c.time_us < _HOPELESS * leaders[0].time_us]
        if not hopeful or screen.backlog > _MOST_BACKLOG:
            if not screen.wait_for(None, deadline):
                return
            continue
        families |= {c.plan: family_of(c.plan) for c in hopeful if c.plan not in families}
        plan = min(hopeful, key=lambda c: c.time_us * (1 + 0.5 * spent_s[families[c.plan]] / budget_s)).plan
        began, offered = time.monotonic(), 0
        screen.idle()
        for move in moves.setdefault(plan, space.moves(screen.arena.problem, plan)):
            offered += screen.offer(move)
            if offered == _MOVES_AT_ONCE or time.monotonic() > deadline:
                break
        else:
            exhausted.add(plan)
        spent_s[families[plan]] += time.monotonic() - began
