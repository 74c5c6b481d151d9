"""Queueing what is neither tuned nor queued."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from pretune.cache.reading import Miss, batches
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import DailyBudget, Priority, Spec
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

    def spec(self, problem: Problem, stored: Record | Miss) -> Spec:
        limit = self.workspace_limit
        if limit is None:
            return Spec(problem, limit_is_default=True)
        if not self.trusted and isinstance(stored, Record):
            limit = max(limit, stored.evidence.workspace_limit)
        return Spec(problem, limit)


@dataclass
class Submission:
    target_id: str
    effort: Effort
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by problem key
    problems: dict[str, Problem] = field(default_factory=dict)
    more_ranges: list[Problem] = field(default_factory=list)  # of families that `problems` has another range of
    ticket: int | None = None  # the inbox's, if it went that way
    order: Order = Order()
    estimates: dict[str, Estimate] = field(default_factory=dict)  # of the jobs, best first

    @property
    def counts(self) -> Counter[Outcome]:
        return Counter(self.outcomes.values())


def submit(fleet: Fleet, target_id: str, problems: Iterable[Problem], order: Order) -> Submission:
    """Each batch is queued whole or not at all, and submitting again after any failure finishes the work."""
    submission, jobs = Submission(target_id, order.effort), fleet.jobs(target_id)
    woken, pytorch = False, jobs.pytorch()
    fleet.plans.add_target(TargetInfo(Target.parse(target_id)))
    for batch in batches(problems):
        fleet.plans.note_use(target_id)
        keys = list(map(problem_key, batch))
        found = zip(batch, fleet.plans.by_key(target_id, keys), strict=True)
        specs = [order.spec(problem, it) for problem, (_, it) in found if needs_job(problem, it, order.effort, pytorch)]
        submission.problems.update(zip(keys, batch, strict=True))
        submission.outcomes |= dict.fromkeys(keys, "tuned")
        if specs:
            made = jobs.enqueue(
                specs,
                order.effort,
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
    return Submission(target_id, "quick", dict.fromkeys(keys, "queued"), problems)
