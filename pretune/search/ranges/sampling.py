"""What is done on the device at one size of a family: a search, the timing of given plans, or their verification."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from itertools import islice
from statistics import median

from msgspec.structs import replace

from pretune.backends.interface import Code, Executable
from pretune.backends.profiler import Profiler
from pretune.ops import planner
from pretune.ops.moving import movable, moved
from pretune.schema.errors import PlanError
from pretune.schema.family import Span
from pretune.schema.plan import Plan, plan_id
from pretune.schema.record import Policy, Ranked, Sample, Timing, default_workspace_limit
from pretune.schema.tensor import Shape
from pretune.search.baseline import library_runner, pytorch_runner
from pretune.search.contract import SearchOptions, Step, Untunable, Watch
from pretune.search.final import race, rounds_within
from pretune.search.measure.arena import Arena
from pretune.search.screen import Candidate, Screen
from pretune.search.space import Space, engine_of, family_of
from pretune.search.tuning import screen_candidates, time_heuristic, witnesses
from pretune.search.verify import LAUNCHES, Verified, Verifier

_FASTEST, _ENGINES, _NEAR_THE_BEST = 3, 3, 1.3
_HOPELESS, _FAR_BEHIND = 1.15, 3.0  # times the baseline: at one size, and so at its neighbours too
_WITNESSES = 3
_MOST_ASKED = 32  # plans, for their traits, which takes a library a millisecond
_COMPILING_S = 60.0


def fastest_for_demands(leaders: list[Candidate], limit: int) -> Iterator[Candidate]:
    """Any number of variations of one plan may lead, and all need the same workspace."""
    for policy in (Policy(limit), Policy(32 << 20), Policy(limit, True, True)):
        lean = (each for each in leaders if each.executable.workspace_bytes <= policy.most_bytes)
        yield from islice((each for each in islice(lean, _MOST_ASKED) if planner.meets(each.executable, policy)), 1)


class Sampler:
    """Its methods raise Untunable at a size that does not fit in memory, or that nothing runs."""

    def __init__(self, span: Span, profiler: Profiler, options: SearchOptions, watch: Watch) -> None:
        self.family, self._watch = span.family, watch
        self._options = replace(options, family=span, earlier=None)
        self.profiler = copy(profiler)
        self.profiler.backend = profiler.backend.for_any_size()
        self.plans: dict[str, Ranked] = {}  # by id, each as it was first found
        self.heuristics: list[Plan] = []
        self.code: dict[str, bytes] = {}  # what the libraries give of the verified plans
        self.tried = self.workspace_limit = 0
        self.rejected: Counter[str] = Counter()

    def search(self, sizes: Shape, largest: Shape) -> list[str]:
        """The ids of the fastest few, of several engines since they differ in how they move, and for each demand."""
        with self._screen(sizes) as screen:
            for library in self.profiler.backend.libraries(screen.arena.problem):
                for plan in library.reaching(self.family.at(largest)):
                    screen.offer(plan)
            heuristic, pytorch = screen_candidates(screen, time.monotonic())
            leaders = [each for each in screen.leaders() if not each.executable.library_compiled]
            leaders = [each for each in leaders if each is not heuristic or each.executable.traits().full_precision]
            if not screen.timed:
                raise Untunable(f"no plan runs it; the last to fail: {screen.last_rejection}")
            self.heuristics.append(movable((heuristic or screen.leaders()[0]).plan, self.family))
            near = [each for each in leaders if each.time_us < _NEAR_THE_BEST * leaders[0].time_us]
            engines = sorted({family_of(each.plan): each for each in near[::-1]}.values(), key=near.index)
            kept = near[:_FASTEST] + engines[:_ENGINES]
            baseline = pytorch.candidate if pytorch else heuristic
            hopeful = [each for each in leaders if not baseline or each.time_us < _FAR_BEHIND * baseline.time_us]
            kept += fastest_for_demands(hopeful, screen.served_limit)
            self.tried, self.rejected = self.tried + screen.tried, self.rejected + screen.rejected
            self.workspace_limit = max(self.workspace_limit, screen.workspace_limit)
            return list(dict.fromkeys(map(self._keep, kept)))

    def outgrows_limit(self, name: str, sizes: Shape) -> bool:
        """Whether that plan runs at this size, but takes more workspace than a runtime allows by default."""
        self._watch(Step(name, _COMPILING_S))
        need = 0
        with suppress(PlanError, MemoryError):
            plan = moved(self.plans[name].plan, problem := self.family.at(sizes))
            need = planner.build(self.profiler.backend, problem, plan).workspace_bytes
        self._watch(Step(None, _COMPILING_S))  # or a crash in what comes next would be blamed on the plan
        return need > default_workspace_limit(self.profiler.backend.memory_bytes)

    def time(self, sizes: Shape, names: Iterable[str]) -> Sample:
        """A plan that is refused at this size, or is far behind the baseline, gets no timing."""
        with self._screen(sizes) as screen:
            plans = self._queue(screen, names)
            baseline = pytorch_runner(screen, screen.arena)
            if baseline is None:
                if (heuristic := time_heuristic(screen)) is None:
                    raise Untunable(f"no plan runs it; the last to fail: {screen.last_rejection}")
                baseline = library_runner(screen, heuristic, limited=self._options.workspace_limit is not None)
            elif self._options.workspace_limit is None:
                screen.workspace_limit = max(screen.workspace_limit, baseline.memory_bytes)
            screen.time_backlog(_COMPILING_S)
            timed = (screen.timed[plan] for plan in plans.values() if plan in screen.timed)
            hopeful = (each for each in timed if each.time_us < _HOPELESS * baseline.candidate.time_us)
            runners = {each.plan: each for each in (baseline.candidate, *hopeful)}
            turns = rounds_within(list(runners.values()), 0.03 * self.profiler.time_scale, 3, 5)
            rounds = race(screen, list(runners.values()), turns if len(runners) > 1 else 1, flushed=True)
            if (theirs := rounds.get(baseline.candidate.plan)) is None:
                raise Untunable(f"its baseline does not run reliably: {screen.last_rejection}")
            timings = {
                name: Timing(
                    round(median(rounds[plan].warm_us), 3),
                    round(median(rounds[plan].flushed_us), 3),
                    runners[plan].executable.workspace_bytes,
                )
                for name, plan in plans.items()
                if plan in rounds
            }
            best = min(rounds.values(), key=lambda each: median(each.warm_us))
            return Sample(sizes, baseline.measured(theirs, best, compiled=False), timings)

    def verify(self, sizes: Shape, plans: Mapping[str, Ranked], code: Code | None) -> dict[str, Verified | str]:
        """Build as a runtime would with this code. For each plan that is not refused: what it proved, or its fault."""
        verdicts: dict[str, Verified | str] = {}
        with self._screen(sizes) as screen:
            problem, backend = screen.arena.problem, self.profiler.backend.for_any_size(code)
            for plan in Space(self.profiler.backend, screen.workspace_limit).listed(problem)[:_WITNESSES]:
                screen.queue(plan)
            screen.time_backlog(_COMPILING_S)
            verifier = Verifier(screen.arena, lambda: witnesses(screen))
            for name, ranked in plans.items():
                screen.announce(ranked.plan)
                try:
                    executable = planner.build(backend, problem, plan := moved(ranked.plan, problem), code)
                except PlanError:
                    continue
                verifier.witness_for(engine_of(plan))
                with screen.attempt(plan, LAUNCHES):
                    verdicts[name] = self._verified(verifier, plan, executable, may_spread=ranked.is_unchecked)
                verdicts.setdefault(name, screen.last_rejection)
        return verdicts

    def _verified(self, verifier: Verifier, plan: Plan, executable: Executable, *, may_spread: bool) -> Verified:
        verdict = verifier.verify(engine_of(plan), executable, may_spread=may_spread)
        self.code |= {name: part for name, part in executable.code().items() if name}  # a description is one size's
        return verdict._replace(repeatable=verdict.repeatable and executable.traits().deterministic)

    @contextmanager
    def _screen(self, sizes: Shape) -> Iterator[Screen]:
        with Arena(self.profiler, self.family.at(sizes)) as arena:
            screen = Screen(arena, self._options, self._watch)
            screen.idle()
            yield screen
            screen.idle()

    def _keep(self, candidate: Candidate) -> str:
        plan, built, time_us = movable(candidate.plan, self.family), candidate.executable, round(candidate.time_us, 3)
        deterministic, full_precision = built.traits()
        ranked = Ranked(
            plan,
            time_us,
            time_us,
            built.workspace_bytes,
            deterministic,
            True,
            full_precision,
            built.compiled,
            None,
            True,
        )
        self.plans.setdefault(plan_id(plan), ranked)
        return plan_id(plan)

    def _queue(self, screen: Screen, names: Iterable[str]) -> dict[str, Plan]:
        plans = {}
        for name in names:
            with suppress(PlanError):
                plans[name] = moved(self.plans[name].plan, screen.arena.problem)
                screen.queue(plans[name])
        return plans
