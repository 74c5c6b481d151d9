"""Decide which candidates to time, within the effort's time."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import NamedTuple

from pretune.ops import rewrites
from pretune.ops.moving import is_library_compiled, moved
from pretune.schema.errors import PlanError
from pretune.schema.plan import Composite, Inner, KernelPlan, Plan, PyTorchPlan
from pretune.schema.problem import Problem, moved_bytes
from pretune.schema.record import Effort
from pretune.search.screen import Screen
from pretune.search.space import Space, family_of


class EffortTimes(NamedTuple):
    """Seconds from the search's start."""

    lists_s: float
    moves_s: float
    unlisted_s: float = 0.0


EFFORT_TIMES: dict[Effort, EffortTimes] = {
    "quick": EffortTimes(6.5, 0.0),
    "standard": EffortTimes(6.5, 2.2),
    "exhaustive": EffortTimes(120.0, 60.0, 40.0),
}
_FIRST_PLAN_S = 120.0  # a compiler that never answers must not hold the job
_PARTS_COMPILING_S = 3.0
_BASELINE_RUNS = 6  # the lists and the moves each get this many runs of the baseline more, so slow problems have time
_LEAST_SHARE = 0.3  # of the effort's time is left for moves even after slow lists
_MOST_BACKLOG = 24
_HOPELESS = 2.0
_FAR_AHEAD = 3.0
_FLOPS_PER_BYTE = 20  # past this our kernels wait for arithmetic, and a rewrite for the tensor cores may beat them
_MOVES_AT_ONCE = 6
_STALL_SHARE, _STALL_TRIES = 0.4, 200  # give up after this share of the time, and this many candidates, with no gain


def queue_starts(screen: Screen, space: Space, effort: Effort) -> list[Plan]:
    """Queue the libraries' lists and, unless our own kernels may spare them, the rewrites. Returns what to time."""
    problem = screen.arena.problem
    screen.idle()
    listed = space.listed(problem)
    for plan in listed:
        screen.queue(plan)
    rewritten = [] if _our_kernels(listed) and _is_memory_bound(problem) else _queue_rewrites(screen, space, effort)
    return listed or rewritten[:1]


def _queue_rewrites(screen: Screen, space: Space, effort: Effort) -> list[Plan]:
    problem = screen.arena.problem
    screen.idle()
    rewritten = list(space.rewritten(problem)) if EFFORT_TIMES[effort].moves_s or not space.listed(problem) else []
    for plan in rewritten:
        screen.queue(plan)
    return rewritten


def _our_kernels(plans: list[Plan]) -> list[Plan]:
    return [plan for plan in plans if isinstance(plan, KernelPlan)]


def _is_memory_bound(problem: Problem) -> bool:
    return problem.flops < _FLOPS_PER_BYTE * moved_bytes(problem)


def explore(
    screen: Screen,
    space: Space,
    earlier: list[Plan],
    listed: list[Plan],
    effort: Effort,
    started: float,
    excused_s: float,
    baseline_s: float,
) -> None:
    """`excused_s` has been spent on the baseline's compiling and first runs, which does not shorten the moves."""
    lists_s, *scaled = EFFORT_TIMES[effort]
    moves_s, unlisted_s = (seconds * screen.arena.profiler.time_scale for seconds in scaled)
    more_s = _BASELINE_RUNS * baseline_s
    lists_end = max(started + lists_s, time.monotonic() + _LEAST_SHARE * lists_s) + more_s
    problem, required, ours = screen.arena.problem, earlier + listed, _our_kernels(listed)
    # Without these, our kernel would be far ahead of a mere fallback, or its compiling would use up their time.
    screen.time_compiled([plan for plan in listed if isinstance(plan, PyTorchPlan)])
    if ours and not unlisted_s and _is_far_ahead(screen, ours[0], lists_end):
        screen.abandon([plan for plan in listed if plan not in earlier + ours])
    elif ours and _is_memory_bound(problem):
        _queue_rewrites(screen, space, effort)
    screen.time_compiled(required, lists_end)
    screen.idle()
    for plan in space.everything(problem) if unlisted_s else ():
        if time.monotonic() > started + excused_s + unlisted_s:
            break
        screen.offer(plan)
    if moves_s:
        _time_first_rewrites(screen, started + _FIRST_PLAN_S)
        moves_end = max(started + excused_s + moves_s, time.monotonic() + _LEAST_SHARE * moves_s + more_s)
        _climb(screen, space, moves_end, moves_s)
    while screen.time_when_compiled(required, lists_end if screen.timed else started + _FIRST_PLAN_S):
        pass
    screen.time_backlog(0)


def _time_first_rewrites(screen: Screen, until: float) -> None:
    """One plan of each. Triton's processes take seconds to start, in which a worker's first job would lose them all."""
    backend, problem = screen.arena.profiler.backend, screen.arena.problem
    rewritten = (plan for plan in reversed(screen.backlog) if isinstance(plan, Composite))
    first = {(it.rewrite, it.options): it for it in rewritten if not is_library_compiled(backend, problem, it)}
    while screen.time_when_compiled(first.values(), until):
        pass


def _is_far_ahead(screen: Screen, ours: Plan, until: float) -> bool:
    """Of the library's first choice. Its later ones will not catch up then, and some take seconds for one launch."""
    first = screen.leaders()[:1]
    while screen.time_when_compiled([ours], until):
        pass
    return any(ours in screen.timed and _FAR_AHEAD * screen.timed[ours].time_us < each.time_us for each in first)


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
        gained_at, timed_by_then = screen.last_gain
        stalled = time.monotonic() - gained_at > _STALL_SHARE * budget_s and len(leaders) - timed_by_then > _STALL_TRIES
        if stalled or not hopeful or len(screen.backlog) > _MOST_BACKLOG:
            if not screen.time_when_compiled(None, deadline):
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


def screen_leader_in_parts(screen: Screen, limit: int) -> None:
    """When the fastest plan takes more memory than `limit`, try it on part of the problem at a time."""
    problem, leader = screen.arena.problem, next(iter(screen.leaders()), None)
    if leader is None or leader.executable.workspace_bytes <= limit:
        return
    for name, options in rewrites.in_parts(problem, leader.executable.workspace_bytes):
        with suppress(PlanError):
            parts = rewrites.recipe(name, options, problem).inner_problems
            screen.queue(Composite(name, options, tuple(Inner(part, moved(leader.plan, part)) for part in parts)))
    screen.time_backlog(_PARTS_COMPILING_S)
