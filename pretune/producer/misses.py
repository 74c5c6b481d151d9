"""Queueing the problems that runtimes missed, most called first."""

import math
from dataclasses import replace

from pretune.cache import misses
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import DailyBudget
from pretune.producer.submit import Order, Submission, submit
from pretune.schema.errors import BadInput
from pretune.schema.problem import problem_key
from pretune.schema.record import Effort

ESTIMATE_S: dict[Effort, float] = {"quick": 2, "standard": 5, "exhaustive": 60}


def with_budget(order: Order, gpu_hours: float) -> Order:
    if not 0 <= gpu_hours < math.inf:
        raise BadInput(f"--gpu-hours: expected a number of hours, got {gpu_hours}")
    return replace(order, budget=DailyBudget(gpu_hours * 3600, ESTIMATE_S[order.effort]))


def submit_misses(
    fleet: Fleet, target_id: str, order: Order, min_calls: int, most: int = misses.MAX_MISSES
) -> Submission:
    """A miss stays noted until it is tuned or has failed, so one whose job is lost is queued again next time."""
    problems = [missed.problem for missed in misses.most_called(fleet.cache, target_id, most, min_calls)]
    # A worker of format 1 completes no record, so the miss would stay and be queued for ever.
    submission = submit(fleet, target_id, problems, replace(order, complete=False))
    settled = (problem for problem in problems if submission.outcomes[problem_key(problem)] in ("tuned", "failed"))
    misses.remove(fleet.cache, target_id, settled)
    return submission
