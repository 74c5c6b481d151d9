"""Build candidates and time each by the median of three."""

import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from statistics import median
from typing import Any

import msgspec

from pretune.backends.interface import Compiling, Executable
from pretune.ops import planner
from pretune.ops.moving import is_library_compiled, movable
from pretune.schema.errors import PlanError
from pretune.schema.plan import Plan, plan_id
from pretune.schema.record import DEFAULT_SEARCH_WORKSPACE_LIMIT, default_workspace_limit
from pretune.search.contract import SearchOptions, Step, Watch
from pretune.search.measure.arena import Arena
from pretune.search.selection import LEAST_GAIN
from pretune.search.space import engine_of
from pretune.search.verify import Rejected

_FAR_BEHIND = 1.25
_HOPELESS, _DEAR_US = 4.0, 10e3
_LOADING_US = 500e3
_BASE_DEADLINE_S = 30.0  # a build may compile, and a first launch loads code
_SLOWEST_FLOPS = 1e10  # per second: no working plan is slower, even NumPy's


class Outsider(msgspec.Struct, frozen=True):
    """Stands where a plan would for a baseline, which is timed and can crash like one, but is never stored."""

    name: str


@dataclass
class Candidate:
    plan: Any  # or an Outsider
    executable: Executable
    time_us: float


class Screen:
    """The candidates of one search, and what became of them."""

    def __init__(self, arena: Arena, options: SearchOptions, watch: Watch) -> None:
        self.arena, self.options, self._watch = arena, options, watch
        self.served_limit = default_workspace_limit(arena.profiler.backend.memory_bytes)  # a runtime's, by default
        by_default = max(DEFAULT_SEARCH_WORKSPACE_LIMIT, self.served_limit)
        self.workspace_limit = by_default if options.workspace_limit is None else options.workspace_limit
        self._engine_us: dict[Hashable, float] = {}  # the best of each
        self.timed: dict[Plan, Candidate] = {}
        self.rejected: Counter[str] = Counter()
        self.last_rejection = "no library or rewrite proposes a plan"
        self.last_gain = (time.monotonic(), 0)  # when the lead last changed clearly, and how many were timed by then
        self._seen: set[Plan] = set()
        self._compiling: dict[Plan, Compiling] = {}
        self._slowest_s = arena.problem.flops / _SLOWEST_FLOPS

    @property
    def tried(self) -> int:
        return len(self._seen) - len(self._compiling)

    @property
    def backlog(self) -> list[Plan]:
        """The plans that are queued and not yet timed."""
        return list(self._compiling)

    def leaders(self) -> list[Candidate]:
        return sorted(self.timed.values(), key=lambda candidate: candidate.time_us)

    def id_of(self, plan: Plan) -> str:
        return plan_id(movable(plan, self.options.family.family) if self.options.family else plan)

    def offer(self, plan: Plan) -> bool:
        """Time the plan now, or once it is compiled. Returns False if it was offered before."""
        if not self.queue(plan):
            return False
        self.time_compiled([plan])
        return True

    def queue(self, plan: Plan) -> bool:
        """Only start compiling it."""
        if plan in self._seen:
            return False
        if self._admit(plan):
            with self.attempt(plan):
                backend, problem = self.arena.profiler.backend, self.arena.problem
                if self.options.family and is_library_compiled(backend, problem, plan):
                    raise PlanError("the library would compile it for each size")
                self._compiling[plan] = planner.precompile(backend, problem, plan)
        return True

    def offer_built(self, plan: Plan, executable: Executable) -> None:
        """Time the heuristic's plan, unless it has been judged."""
        if self._compiling.pop(plan, None) is not None or (plan not in self._seen and self._admit(plan)):
            self._time(plan, executable)

    def time_outsider(self, outsider: Any, executable: Executable) -> Candidate | None:
        """None if it has been barred, or fails."""
        if plan_id(outsider) not in self.options.barred:
            with self.attempt(outsider):
                return Candidate(outsider, executable, self._median_us(executable, float("inf")))
        return None

    def time_compiled(self, plans: Iterable[Plan] | None = None, until: float = float("inf")) -> None:
        for plan in list(self._compiling if plans is None else plans):
            ready = plan in self._compiling and all(future.done() for future in self._compiling[plan])
            if ready and time.monotonic() < until:
                del self._compiling[plan]
                self._time(plan)

    def time_when_compiled(self, plans: Iterable[Plan] | None, until: float) -> bool:
        """Wait until more is compiled, and time it. Returns False if time is up, or none of these plans is waiting."""
        waiting = [plan for plan in (self._compiling if plans is None else plans) if plan in self._compiling]
        left_s = until - time.monotonic()
        if not waiting or left_s <= 0:
            return False
        running = [[future for future in self._compiling[plan] if not future.done()] for plan in waiting]
        if all(running):
            self.idle(left_s)
            wait(list(chain.from_iterable(running)), left_s, FIRST_COMPLETED)
        self.time_compiled(waiting, until)
        return True

    def time_backlog(self, seconds: float) -> None:
        """Time what is compiled within so long, and abandon the rest."""
        until = time.monotonic() + seconds
        while self.time_when_compiled(None, until):
            pass
        self.abandon(list(self._compiling))

    def abandon(self, plans: Iterable[Plan]) -> None:
        """Those of them that are still waiting."""
        dropped = {plan: self._compiling.pop(plan) for plan in plans if plan in self._compiling}
        self._seen -= dropped.keys()
        for future in set(chain(*dropped.values())).difference(*self._compiling.values()):  # plans may share a kernel
            future.cancel()

    def idle(self, seconds: float = 0.0) -> None:
        """Announce work that is no candidate's."""
        self._watch(Step(None, seconds + 2 * _BASE_DEADLINE_S + self._slowest_s))

    def announce(self, plan: Plan, launches: int = 4) -> None:
        known = self.timed.get(plan) or next(iter(self.timed.values()), None)
        each_s = min(self._slowest_s, 100 * known.time_us / 1e6) if known else self._slowest_s
        self._watch(Step(self.id_of(plan), _BASE_DEADLINE_S + launches * each_s))

    @contextmanager
    def attempt(self, plan: Any, launches: int = 4) -> Iterator[None]:
        """Announce work on a candidate. If it fails, the candidate is rejected and the search goes on."""
        self.announce(plan, launches)
        try:
            yield
        except (Rejected, PlanError, MemoryError) as error:
            self.arena.profiler.synchronize()
            cause = "unsupported" if isinstance(error, PlanError) else "out_of_memory"
            reason = error.reason if isinstance(error, Rejected) else cause
            self.rejected += Counter([] if isinstance(plan, Outsider) else [reason])
            self.last_rejection = str(error) or reason
            self.timed.pop(plan, None)

    def _admit(self, plan: Plan) -> bool:
        self._seen.add(plan)
        if barred := self.options.barred.get(self.id_of(plan)):
            self.rejected[barred] += 1
        return not barred

    def _time(self, plan: Plan, built: Executable | None = None) -> None:
        best_us = min((candidate.time_us for candidate in self.timed.values()), default=float("inf"))
        engine = engine_of(plan)
        if built is None and self._engine_us.get(engine, 0) > max(_HOPELESS * best_us, _DEAR_US):
            self._seen.discard(plan)  # no knob makes up for that, and each try would take long
            return
        with self.attempt(plan):
            executable = built or planner.build(self.arena.profiler.backend, self.arena.problem, plan)
            if executable.workspace_bytes > self.workspace_limit:
                need, limit = executable.workspace_bytes, self.workspace_limit
                raise Rejected("workspace", f"a plan needs {need} bytes and the search's limit is {limit}")
            if built is None and not executable.traits().full_precision:
                raise Rejected("inexact", "it rounds partial sums to 16 bits")
            time_us = self._median_us(executable, best_us)
            self.timed[plan] = Candidate(plan, executable, time_us)
            self._engine_us[engine] = min(time_us, self._engine_us.get(engine, time_us))
            if time_us < (1 - LEAST_GAIN) * best_us:
                self.last_gain = (time.monotonic(), len(self.timed))

    def _median_us(self, executable: Executable, best_us: float) -> float:
        profiler, launch = self.arena.profiler, self.arena.timed_launcher(executable)
        began = time.perf_counter()
        launch()  # loads the code, which must not happen behind the blocking kernel
        profiler.synchronize()
        times = [(time.perf_counter() - began) * 1e6]
        if times[0] < 10 * best_us + _LOADING_US:
            times = profiler.time_us(launch, 1)
            if times[0] < min(_FAR_BEHIND * best_us, 10 * _DEAR_US):
                times += profiler.time_us(launch, 2)
        return median(times)
