"""Queueing what is neither tuned nor queued."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from pretune.cache.reading import ABSENT, Miss, PlanReader, batches
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import DailyBudget, Failure, Priority, Spec
from pretune.jobs.needs import needs_job
from pretune.jobs.store import Enqueued
from pretune.producer.estimate import Estimate
from pretune.schema.problem import Problem, problem_key
from pretune.schema.record import Effort, Record
from pretune.schema.target import Target, TargetInfo

Outcome = Literal["tuned", "planned"] | Enqueued  # only a dry run leaves a job planned


@dataclass(frozen=True)
class Order:
    """How the problems of one submit are to be tuned."""

    effort: Effort = "standard"
    workspace_limit: int | None = None  # by default 1 GiB, or as much as the baseline takes
    priority: Priority = "normal"
    retry_failed: bool = False
    budget: DailyBudget | None = None
    trusted: bool = True  # else its workspace limit changes no waiting job's, and narrows no record's
    budget_s: float | None = None  # the GPU time that each target may spend on it
    dry_run: bool = False
    force: bool = False
    efforts: Mapping[str, Effort] = field(default_factory=dict, hash=False)  # by key, where a problem has its own

    def effort_of(self, key: str) -> Effort:
        return self.efforts.get(key, self.effort)


@dataclass
class Submission:
    target_id: str
    order: Order
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by problem key
    problems: dict[str, Problem] = field(default_factory=dict)
    more_ranges: list[Problem] = field(default_factory=list)  # of families that `problems` has another range of
    ticket: int | None = None  # the inbox's, if it went that way
    failures: dict[str, Failure] = field(default_factory=dict)  # of the jobs that had failed before
    estimates: dict[str, Estimate] = field(default_factory=dict)  # of the jobs, best first

    @property
    def counts(self) -> Counter[Outcome]:
        return Counter(self.outcomes.values())

    def chosen(self) -> list[Problem]:
        """The planned jobs, best first."""
        problems = (*(each.problem for each in self.estimates.values()), *self.more_ranges)
        return [problem for problem in problems if self.outcomes[problem_key(problem)] == "planned"]

    def rest(self, spent_s: float) -> tuple[dict[Problem, float], Order]:
        """What the budget left, and the order for the time that remains."""
        calls = {
            each.problem: each.calls for key, each in self.estimates.items() if self.outcomes[key] == "over_budget"
        }
        calls |= {each: 0 for each in self.more_ranges if self.problems[problem_key(each)] in calls}
        return calls, replace(self.order, budget_s=(self.order.budget_s or 0) - spent_s)

    def add(self, plans: PlanReader, batch: Sequence[Problem], pytorch: str) -> list[tuple[Problem, Record | Miss]]:
        """Enter the problems as tuned, and return those that need a job after all."""
        order, wanted = self.order, []
        for problem, (key, stored) in zip(batch, plans.by_key(self.target_id, map(problem_key, batch)), strict=True):
            self.problems[key], self.outcomes[key] = problem, "tuned"
            if needs_job(problem, stored, order.effort_of(key), pytorch, order.force):
                wanted.append((problem, stored))
        return wanted

    def spec(self, problem: Problem, stored: Record | Miss = ABSENT) -> Spec:
        order, estimate = self.order, self.estimates.get(problem_key(problem))
        limit, calls = order.workspace_limit, estimate.calls if estimate else 0
        if limit is None:
            return Spec(problem, limit_is_default=True, calls=calls, force=order.force)
        if not order.trusted and isinstance(stored, Record):
            limit = max(limit, stored.evidence.workspace_limit)
        return Spec(problem, limit, calls=calls, force=order.force)


def submit(
    fleet: Fleet, target_id: str, problems: Iterable[Problem], order: Order, estimates: Mapping[str, Estimate] = {}
) -> Submission:
    """Each batch is queued whole or not at all, and submitting again after any failure finishes the work."""
    submission, jobs = Submission(target_id, order, estimates=dict(estimates)), fleet.jobs(target_id)
    woken, pytorch = False, jobs.pytorch()
    fleet.plans.add_target(TargetInfo(Target.parse(target_id)))
    by_effort = groupby(problems, lambda problem: order.effort_of(problem_key(problem)))
    for effort, batch in ((effort, batch) for effort, alike in by_effort for batch in batches(alike)):
        fleet.plans.note_use(target_id)
        if specs := [submission.spec(*wanted) for wanted in submission.add(fleet.plans, batch, pytorch)]:
            made = jobs.enqueue(
                specs,
                effort,
                order.priority,
                retry_failed=order.retry_failed,
                keep_spec=not order.trusted,
                budget=order.budget,
            )
            submission.outcomes.update(zip((problem_key(spec.problem) for spec in specs), made, strict=True))
            if not woken and {"queued", "waiting"}.intersection(made):
                woken = fleet.wake(target_id)
    return submission


def retry_failed(fleet: Fleet, target_id: str, priority: Priority) -> Submission:
    """Queue all the target's failed jobs again, each at its own effort."""
    jobs = fleet.jobs(target_id)
    keys = jobs.keys("failed")[::-1]
    if jobs.retry(keys, priority):
        fleet.plans.note_use(target_id)
        fleet.wake(target_id)
    problems = {key: spec.problem for key, spec in zip(keys, jobs.specs(keys), strict=True) if spec}
    return Submission(target_id, Order("quick"), dict.fromkeys(keys, "queued"), problems)
