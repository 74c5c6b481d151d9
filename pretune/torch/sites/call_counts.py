"""Counts of calls: for the line at exit, and for the fleet's misses."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping

from pretune.runtime.executor import Executor
from pretune.schema.bounded import tally
from pretune.schema.plan import Plan, describe_plan, plan_id
from pretune.schema.problem import Problem, describe_problem, problem_key
from pretune.torch.sites.routes import Route

_MOST_LISTED = 4096


class CallCounts:
    def __init__(self) -> None:
        self.totals = Counter(served=0, passed=0, missed=0)
        self.saved_us = 0.0  # by the times in the records
        self._used: Counter[tuple[Problem, Plan]] = Counter()
        self._lock = threading.Lock()

    def settle(self, routes: Iterable[Route], executors: Mapping[int, Executor | None]) -> list[Route]:
        """Take in the calls made since the last time, and return the routes that missed in them."""
        missing = []
        with self._lock:
            for route in routes:
                calls, served = (0, 0) if route.pending else route.take_unreported()
                if not calls and not served:
                    continue
                self.totals.update({"served": served, "missed" if route.missed else "passed": calls - served})
                self.saved_us += served * route.saved_us
                missing += [route] * route.missed
                for each in route.bound:
                    if each.missed and (executor := executors.get(route.index)):
                        executor.source.note_miss(each.problem, calls)
                    if each.choice and served:
                        tally(self._used, (each.problem, each.choice.plan), served, _MOST_LISTED)
        return missing

    def plans_used(self) -> list[str]:
        return [
            f"{problem_key(problem)} {calls:>8} calls  {describe_problem(problem)}: "
            f"{describe_plan(plan, brief=True)}, plan {plan_id(plan)}"
            for (problem, plan), calls in self._used.most_common()
        ]
