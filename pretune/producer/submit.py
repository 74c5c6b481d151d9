"""Queueing what is neither tuned nor queued."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from pretune.cache.reading import Miss, batches
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import FORMAT, DailyBudget, Priority, Spec, lacks_baseline, needs_tuning
from pretune.jobs.store import Enqueued
from pretune.schema.problem import Problem, problem_key
from pretune.schema.record import Effort, Record

Outcome = Literal["tuned"] | Enqueued


@dataclass(frozen=True)
class Order:
    """How the problems of one submit are to be tuned."""

    effort: Effort = "standard"
    workspace_limit: int | None = None  # by default 1 GiB, or as much as the baseline takes
    priority: Priority = "normal"
    retry_failed: bool = False
    budget: DailyBudget | None = None
    complete: bool = False  # also queue the problems whose records have no baseline

    def wants(self, stored: Record | Miss) -> bool:
        return needs_tuning(stored, self.effort) or (self.complete and lacks_baseline(stored))


@dataclass
class Submission:
    target_id: str
    effort: Effort
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by problem key

    @property
    def counts(self) -> Counter[Outcome]:
        return Counter(self.outcomes.values())


def submit(fleet: Fleet, target_id: str, problems: Iterable[Problem], order: Order) -> Submission:
    """Each batch is queued whole or not at all, and submitting again after any failure finishes the work."""
    submission, jobs, woken = Submission(target_id, order.effort), fleet.jobs(target_id), set()
    for batch in batches(problems):
        keyed = {problem_key(problem): problem for problem in batch}
        stored = fleet.plans.by_key(target_id, keyed)
        specs = {key: Spec.within(keyed[key], order.workspace_limit) for key, it in stored if order.wants(it)}
        submission.outcomes |= dict.fromkeys(keyed, "tuned")
        if specs:
            made = jobs.enqueue(
                specs, order.effort, order.priority, retry_failed=order.retry_failed, budget=order.budget
            )
            submission.outcomes.update(zip(specs, made, strict=True))
            waiting = (key for key in specs if submission.outcomes[key] in ("queued", "waiting"))
            formats = {keyed[key].since_format for key in waiting}
            woken |= {format for format in formats - woken if fleet.wake(target_id, format)}
    return submission


def retry_failed(fleet: Fleet, target_id: str, priority: Priority) -> Submission:
    """Queue all the target's failed jobs again, each at its own effort."""
    jobs = fleet.jobs(target_id)
    keys = jobs.keys("failed")[::-1]
    if jobs.retry(keys, priority):
        for format in range(1, FORMAT + 1):
            fleet.wake(target_id, format)
    return Submission(target_id, "quick", dict.fromkeys(keys, "queued"))
