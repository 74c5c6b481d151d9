"""Find, build and launch one device's plans: from process memory, else the cache, else the instant heuristic."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from msgspec.structs import replace

from pretune.backends.devices import Device
from pretune.backends.interface import Backend, Executable
from pretune.cache.reading import Miss
from pretune.ops import planner
from pretune.ops.table import open_backend
from pretune.runtime.choice import Choice
from pretune.runtime.known_families import KnownFamilies
from pretune.runtime.range_plans import RangePlans
from pretune.runtime.replays import Replays
from pretune.runtime.source import PlanSource
from pretune.runtime.switches import Disabled
from pretune.schema.bounded import Recent
from pretune.schema.errors import BadInput, PlanError
from pretune.schema.family import Span
from pretune.schema.plan import Plan, describe_plan
from pretune.schema.problem import Problem, describe_problem
from pretune.schema.ranges import RangedRecord
from pretune.schema.record import Policy, Record
from pretune.schema.serving import admitted, limited
from pretune.settings import Settings

MOST_LOOKUPS = 65536
MOST_BUILT = 4096
_BRIEF_S = 0.005
_WORTH_TUNING = ("absent", "damaged", "untrusted", "unreachable")
_DISABLED = Miss("disabled", "PRETUNE_DISABLE covers it")

_executors: "weakref.WeakSet[Executor]" = weakref.WeakSet()
_captured: set[Executable] = set()  # a CUDA graph may launch their code at any time, so they are never unloaded


class Executor:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend = backend
        self.source = PlanSource(settings, backend.target)
        self.choices = Recent[tuple[Problem, Policy], Choice](MOST_BUILT)
        self.launching = threading.Lock()
        self._choosing = threading.RLock()
        self._disabled = Disabled(settings.disable)
        self._lookups = Recent[Problem, Record | Miss](MOST_LOOKUPS)
        self._failures = Recent[Problem, dict[Plan, str]](MOST_LOOKUPS)
        self._ranges = RangePlans(backend, self.source.attachment)
        self.replays: Replays | None = None
        _executors.add(self)

    @classmethod
    def on(cls, device: Device, settings: Settings) -> "Executor":
        return cls(open_backend(device), settings)

    @staticmethod
    def is_worth_tuning(miss: Miss) -> bool:
        return miss.reason in _WORTH_TUNING

    def fetch(self, problems: Iterable[Problem], timeout_s: float | None = None) -> list[Record | Miss]:
        """What the cache holds for each. Those not in memory are asked for together."""
        wanted = list(problems)
        known = {problem: lookup for problem in wanted if (lookup := self._lookups.get(problem))}
        known |= {problem: _DISABLED for problem in wanted if self._disabled.covers(problem)}
        new = [problem for problem in dict.fromkeys(wanted) if problem not in known]
        for problem, found in zip(new, self.source.fetch(new, timeout_s), strict=True):
            known[problem] = self._remember(problem, found)
        return [known[problem] for problem in wanted]

    def fetch_from_ranges(self, problems: Iterable[Problem]) -> bool:
        """Take their records from ranges in memory. Returns whether all plans can be had with no compiling or wait."""
        for problem in problems:
            found = (known := self._lookups.get(problem)) or self.source.families.without_asking(problem)
            if not (isinstance(found, RangedRecord) and self._ranges.is_ready(found.family)):
                return False
            if not known and not self._disabled.covers(problem):
                self._remember(problem, found)
        if is_free := self._choosing.acquire(timeout=_BRIEF_S):
            self._choosing.release()
        return is_free

    def choose(self, problem: Problem, policy: Policy) -> Choice:
        """Raises PlanError if nothing can run the problem within the policy."""
        choice = self.choices.get((problem, policy)) or self._first(problem, policy, self._candidates)
        if choice is None:
            raise self._no_plan(problem, policy)
        return choice

    def choose_cached(self, problem: Problem, policy: Policy) -> Choice | None:
        """The same, for a caller that has its own fallback."""
        return self.choices.get((problem, policy)) or self._first(problem, policy, self._cached)

    def run(
        self,
        problem: Problem,
        policy: Policy,
        pointers: Sequence[int],
        allocate: Callable[[int], int],
        stream: int,
        undo: Callable[[], None] = lambda: None,
    ) -> None:
        """Launch the chosen plan or, if that fails, the next. Demand `capturable` when the stream is capturing.

        A plan may fail between two of its kernels, so `undo` is called after each failure.
        """
        self.backend.activate()
        while True:
            # A capture gets the plan of ordinary calls if it can, so that a graph repeats their results.
            choice = self.choose(problem, replace(policy, capturable=False) if policy.capturable else policy)
            if policy.capturable and choice._capturable is False:
                choice = self.choose(problem, policy)
            if policy.capturable and choice._capturable is False:
                self.give_up(choice, "it cannot be captured in a CUDA graph")
                continue
            try:
                workspace = allocate(choice.workspace_bytes) if choice.workspace_bytes else 0
                if self.launch(choice, pointers, workspace, stream, capturing=policy.capturable):
                    break
            except MemoryError:  # the moment's fault and not the plan's, so only this call takes a leaner one
                undo()
                self.source.count("fallbacks")
                policy = replace(policy, workspace_limit=choice.workspace_bytes // 2)
                if not choice.workspace_bytes or self._first(problem, policy, self._candidates) is None:
                    raise
            except PlanError as error:
                undo()
                self.give_up(choice, str(error))
                if self._first(problem, policy, self._candidates) is None:
                    self.forget([problem])
                    raise
        if choice.reason in _WORTH_TUNING and choice._has_run:  # its first call was noted when it was chosen
            self.source.note_miss(problem)
        choice._has_run = True

    def launch(self, choice: Choice, pointers: Sequence[int], workspace: int, stream: int, *, capturing: bool) -> bool:
        """Returns False, having done nothing, if a capture is under way and this plan would spoil it."""
        with self.launching:
            if capturing:
                if choice._capturable is None:
                    choice._capturable = self.backend.can_capture(choice._executable, pointers, workspace)
                if not choice._capturable:
                    return False
                _captured.add(choice._executable)
            elif self.replays is not None and choice._capturable:
                self.replays.launch(choice._executable, pointers, workspace, stream)
                return True
            choice._executable.launch(pointers, workspace, stream)
        return True

    def start_replaying(self) -> Replays:
        """Replay those launches that repeat, of plans that a worker has verified in a graph."""
        self.replays = Replays(self.backend)
        return self.replays

    def drop_recordings(self) -> None:
        with self.launching:
            if self.replays is not None:
                self.replays.close()

    def give_up(self, choice: Choice, why: str) -> None:
        """Stop using a plan that failed."""
        with self._choosing:
            self._fail(choice.problem, choice.plan, why)
            for key, other in self.choices.items():
                if other is choice:
                    self.choices.discard(key)

    def forget(self, problems: Iterable[Problem] | None = None) -> None:
        """Look these problems, or all, up afresh when they next come. A range stands for all."""
        chosen = set(problems or ())
        with self._choosing:
            if everything := problems is None or any(isinstance(problem, Span) for problem in chosen):
                chosen = {problem for problem, _ in (*self._lookups.items(), *self._failures.items())}
                self.source.families = KnownFamilies()
            elif self.source.families:
                self.source.families.doubt(chosen)
            for problem in chosen:
                self._lookups.discard(problem)
                self._failures.discard(problem)
            for key, _ in self.choices.items() if everything or chosen else ():
                if everything or key[0] in chosen:
                    self.choices.discard(key)

    def _remember(self, problem: Problem, found: Record | Miss) -> Record | Miss:
        if isinstance(found, Record) and (family := found.family if isinstance(found, RangedRecord) else found).ranges:
            if self._disabled.covers(family.problem):
                found = _DISABLED
            else:
                self._ranges.prepare(family)
        if isinstance(found, Record) and found.evidence.memory_bytes != self.backend.memory_bytes:
            found = replace(found, evidence=replace(found.evidence, memory_bytes=self.backend.memory_bytes))
        self.source.count("hits" if isinstance(found, Record) else "misses")
        if isinstance(found, RangedRecord):
            self.source.count("range_hits")
        return self._lookups.add(problem, found)

    def _first(
        self, problem: Problem, policy: Policy, candidates: Callable[[Problem, Policy, Record | Miss], Iterator[Choice]]
    ) -> Choice | None:
        if isinstance(problem, Span):
            raise BadInput(f"{describe_problem(problem)} is a range, and a plan is for one of its sizes")
        (found,) = self.fetch([problem])  # outside the lock: other threads need not wait for Redis
        with self._choosing, self.backend.building():
            choice = self.choices.get((problem, policy)) or next(candidates(problem, policy, found), None)
            if choice is None:
                return None
            if choice.reason in _WORTH_TUNING:
                self.source.note_miss(problem)
            choice.failures = tuple(self._failed(problem).values())
            return self.choices.add((problem, policy), choice)

    def _cached(self, problem: Problem, policy: Policy, found: Record | Miss) -> Iterator[Choice]:
        if not isinstance(found, Record):
            return
        policy = limited(found, policy)
        for ranked in admitted(found, policy):
            if ranked.plan in self._failed(problem):
                continue
            attachment = self.source.attachment(ranked.attachment) if ranked.attachment else None
            try:
                if isinstance(found, RangedRecord):
                    if not planner.meets(built := self._ranges.build(found, ranked.plan), policy):
                        continue  # its needs differ with the size
                else:
                    built = planner.build(self.backend, problem, ranked.plan, planner.unpack_code(attachment))
            except PlanError as error:
                self._fail(problem, ranked.plan, str(error))
                continue
            if (need := built.workspace_bytes) <= policy.most_bytes:
                yield Choice(problem, "cache", ranked.plan, need, None, ranked.time_us, built, ranked.capturable)
            else:
                self._fail(problem, ranked.plan, f"it needs {need} bytes of workspace, more than its record says")

    def _candidates(self, problem: Problem, policy: Policy, found: Record | Miss) -> Iterator[Choice]:
        yield from self._cached(problem, policy, found)
        failed = self._failed(problem)
        reason = found.reason if isinstance(found, Miss) else "failed" if failed else "policy"
        defaults = planner.defaults(self.backend, problem, policy)
        if ranged := isinstance(found, RangedRecord):
            defaults = chain(self._ranges.defaults(found, policy), defaults)
        for plan, built in defaults:
            if ranged and not failed:  # the range says that nothing beats it
                yield Choice(problem, "cache", plan, built.workspace_bytes, None, None, built, None)
            elif plan not in failed:
                yield Choice(problem, "heuristic", plan, built.workspace_bytes, reason, None, built, None)

    def _failed(self, problem: Problem) -> dict[Plan, str]:
        return dict(self._failures.get(problem) or {})

    def _fail(self, problem: Problem, plan: Plan, why: str) -> None:
        self._failures.add(problem, {})[plan] = f"{describe_plan(plan, brief=True)}: {why}"
        self.source.count("fallbacks")

    def _no_plan(self, problem: Problem, policy: Policy) -> PlanError:
        demands = [name for name in ("deterministic", "capturable", "full_precision") if getattr(policy, name)]
        with self.backend.building():
            roomy = next(planner.defaults(self.backend, problem, replace(policy, workspace_limit=None)), None)
        message = f"no {', '.join(demands) or 'working'} plan runs {describe_problem(problem)}"
        if roomy and roomy.executable.workspace_bytes > policy.most_bytes:
            need = roomy.executable.workspace_bytes
            message += f" in {policy.most_bytes} bytes of workspace: raise workspace_limit to {need}"
        return PlanError(message)


def _after_fork() -> None:
    for executor in _executors:  # another thread may have held them, and it does not exist here
        executor.launching, executor._choosing = threading.Lock(), threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
