"""Queueing the problems that runtimes missed."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from pretune.cache import misses
from pretune.cache.reading import Miss
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import DailyBudget, Failure
from pretune.jobs.needs import needs_completing
from pretune.producer.budget import submit_best_first
from pretune.producer.options import amount
from pretune.producer.submit import Order, Submission
from pretune.schema.errors import BadInput
from pretune.schema.family import Span, families
from pretune.schema.problem import Problem, problem_key
from pretune.schema.ranges import FamilyRanges, RangedRecord
from pretune.schema.record import Effort, Record
from pretune.workloads import Item
from pretune.workloads.ranges import with_ranges

ESTIMATE_S: dict[Effort, float] = {"quick": 2, "standard": 5, "exhaustive": 60}


def with_budget(order: Order, gpu_hours: float) -> Order:
    gpu_hours = amount("gpu_hours", gpu_hours, "hours", most=1e12)
    if order.dry_run:
        raise BadInput("--dry-run does not go with --gpu-hours; --budget limits one submit")
    return replace(order, budget=DailyBudget(gpu_hours * 3600, ESTIMATE_S[order.effort]))


def submit_misses(
    fleet: Fleet, target_id: str, order: Order, min_calls: int, most: int = misses.MAX_MISSES
) -> Submission:
    """A miss stays noted until it is tuned or has failed, so one whose job is lost is queued again next time."""
    calls = dict(misses.most_called(fleet.cache, target_id, most, min_calls))
    answers = dict(zip(calls, fleet.plans.answers(target_id, list(calls)), strict=True))
    untuned = {problem: calls[problem] for problem, found in answers.items() if isinstance(found, Miss)}
    # A problem with a record was missed because that needs completing, unless it has been tuned since.
    job_of = {problem: _holder(problem, found) for problem, found in answers.items()}
    wanted, pytorch = Counter(_with_ranges(fleet, target_id, untuned)), fleet.jobs(target_id).pytorch()
    for problem, found in answers.items():
        if isinstance(found, Record) and (job_of[problem] == problem or needs_completing(found, pytorch)):
            wanted[job_of[problem]] += calls[problem]
    submission = submit_best_first(fleet, target_id, wanted, order)
    settled = (
        problem
        for problem, job in job_of.items()
        if (job != problem and job not in wanted) or submission.outcomes.get(problem_key(job)) in ("tuned", "failed")
    )
    if not order.dry_run:
        misses.remove(fleet.cache, target_id, settled)
    return submission


def _holder(problem: Problem, found: Record | Miss) -> Problem:
    """The range that serves the problem, or else the problem itself."""
    return FamilyRanges(found.family).family.over(found.held.box) if isinstance(found, RangedRecord) else problem


def _with_ranges(fleet: Fleet, target_id: str, calls: Mapping[Problem, int]) -> Mapping[Problem, int]:
    """Each size stays a job where its range has failed, or is tuned and the size still misses."""
    items, jobs = [Item(problem, count=count) for problem, count in calls.items()], fleet.jobs(target_id)
    spans = [item.problem for item in with_ranges(items, calls) if isinstance(item.problem, Span)]
    if not spans:
        return calls
    states = zip(spans, jobs.states(list(map(problem_key, spans))), fleet.plans.answers(target_id, spans), strict=True)
    tried = {span.family for span, state, found in states if isinstance(state, Failure) or isinstance(found, Record)}
    seen = {problem for problem in calls if next(families(problem), None) not in tried}
    return {item.problem: item.count for item in with_ranges(items, seen)}
