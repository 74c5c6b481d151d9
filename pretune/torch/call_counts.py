"""Counts of calls: for the line at exit, for the fleet's misses, and for a recorded workload."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from pretune.runtime.executor import Executor
from pretune.schema.bounded import tally
from pretune.schema.plan import describe_plan, plan_id
from pretune.schema.problem import Problem, describe_problem, problem_key, workload_line
from pretune.torch.routes import Route

MOST_RECORDED = 100_000
_MOST_LISTED = 4096


class CallCounts:
    def __init__(self, record_into: Path | None) -> None:
        self.totals = Counter(served=0, passed=0, missed=0)
        self._record_into = record_into
        self._recorded: Counter[Problem] = Counter()
        self._used: Counter[tuple[Problem, str, str]] = Counter()
        self._lock = threading.Lock()

    def settle(self, routes: Iterable[Route], executors: Mapping[int, Executor | None]) -> list[Route]:
        """Take in the calls made since the last time, and return the routes that missed in them."""
        missing, recorded = [], False
        with self._lock:
            for route in routes:
                calls, served = (0, 0) if route.pending else route.take_unreported()
                if not calls and not served:
                    continue
                self.totals.update({"served": served, "missed" if route.missed else "passed": calls - served})
                missing += [route] * route.missed
                for site in route.sites:
                    if site.missed and (executor := executors.get(route.index)):
                        executor.source.note_miss(site.problem, calls)
                    if site.choice and served:
                        used = (site.problem, plan_id(site.choice.plan), describe_plan(site.choice.plan, brief=True))
                        tally(self._used, used, served, _MOST_LISTED)
                    if self._record_into:
                        recorded = True
                        tally(self._recorded, site.problem, calls, MOST_RECORDED)
            if recorded and self._record_into:
                # Written as it goes, since a server is often ended by a signal that runs no exit handler.
                draft = self._record_into / f"{os.getpid()}.draft"
                draft.write_bytes(b"".join(workload_line(*item) for item in self._recorded.items()))
                draft.replace(draft.with_suffix(".jsonl"))
        return missing

    def plans_used(self) -> list[str]:
        return [
            f"{problem_key(problem)} {calls:>8} calls  {describe_problem(problem)}: {words}, plan {name}"
            for (problem, name, words), calls in self._used.most_common()
        ]
