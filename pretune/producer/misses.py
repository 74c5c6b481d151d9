"""Queueing the problems that runtimes missed."""

import math
from dataclasses import replace

from pretune.cache import misses
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import DailyBudget
from pretune.producer.budget import submit_best_first
from pretune.producer.submit import Order, Submission
from pretune.schema.errors import BadInput
from pretune.schema.problem import problem_key
from pretune.schema.record import Effort

ESTIMATE_S: dict[Effort, float] = {"quick": 2, "standard": 5, "exhaustive": 60}


def with_budget(order: Order, gpu_hours: float) -> Order:
    if not 0 <= gpu_hours < math.inf:
        raise BadInput(f"--gpu-hours: expected a number of hours, got {gpu_hours}")
    if order.dry_run:
        raise BadInput("--dry-run does not go with --gpu-hours; --budget limits one submit")
    return replace(order, budget=DailyBudget(gpu_hours * 3600, ESTIMATE_S[order.effort]))


def submit_misses(
    fleet: Fleet, target_id: str, order: Order, min_calls: int, most: int = misses.MAX_MISSES
) -> Submission:
    """A miss stays noted until it is tuned or has failed, so one whose job is lost is queued again next time."""
    calls = dict(misses.most_called(fleet.cache, target_id, most, min_calls))
    # A worker of format 1 completes no record, so the miss would stay and be queued for ever.
    submission = submit_best_first(fleet, target_id, calls, replace(order, complete=False))
    settled = (problem for problem in calls if submission.outcomes[problem_key(problem)] in ("tuned", "failed"))
    if not order.dry_run:
        misses.remove(fleet.cache, target_id, settled)
    return submission
