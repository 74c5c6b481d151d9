"""Queueing what is neither tuned nor queued."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from pretune.cache.reading import KnownTarget, batches
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import DailyBudget, Priority, Spec, needs_tuning
from pretune.jobs.store import Enqueued
from pretune.schema.problem import Problem, problem_key
from pretune.schema.record import DEFAULT_SEARCH_WORKSPACE_LIMIT, Effort

STALE_AFTER_S = 7 * 86400

Outcome = Literal["tuned"] | Enqueued


@dataclass(frozen=True)
class Order:
    """How the problems of one submit are to be tuned."""

    effort: Effort = "standard"
    workspace_limit: int = DEFAULT_SEARCH_WORKSPACE_LIMIT
    priority: Priority = "normal"
    retry_failed: bool = False
    budget: DailyBudget | None = None


@dataclass
class Submission:
    target_id: str
    effort: Effort
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by problem key

    @property
    def counts(self) -> Counter[Outcome]:
        return Counter(self.outcomes.values())


def is_stale(known: KnownTarget) -> bool:
    """Whether the target has been without a worker for so long that it gets only jobs that name it."""
    return known.last_seen is None or time.time() - known.last_seen > STALE_AFTER_S


def submit(fleet: Fleet, target_id: str, problems: Iterable[Problem], order: Order) -> Submission:
    """Each batch is queued whole or not at all, and submitting again after any failure finishes the work."""
    submission, jobs, woken = Submission(target_id, order.effort), fleet.jobs(target_id), False
    for batch in batches(problems):
        keyed = {problem_key(problem): problem for problem in batch}
        stored = fleet.plans.by_key(target_id, keyed)
        specs = {key: Spec(keyed[key], order.workspace_limit) for key, it in stored if needs_tuning(it, order.effort)}
        submission.outcomes |= dict.fromkeys(keyed, "tuned")
        if specs:
            made = jobs.enqueue(
                specs, order.effort, order.priority, retry_failed=order.retry_failed, budget=order.budget
            )
            submission.outcomes.update(zip(specs, made, strict=True))
            if not woken and ("queued" in made or "waiting" in made):
                woken = fleet.wake(target_id)
    return submission


def retry_failed(fleet: Fleet, target_id: str, priority: Priority) -> Submission:
    """Queue all the target's failed jobs again, each at its own effort."""
    jobs = fleet.jobs(target_id)
    keys = jobs.keys("failed")[::-1]
    if jobs.retry(keys, priority):
        fleet.wake(target_id)
    return Submission(target_id, "quick", dict.fromkeys(keys, "queued"))
