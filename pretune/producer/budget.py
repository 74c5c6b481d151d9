"""Which problems are tuned first, and which fit a budget of GPU time."""

import math
from collections.abc import Iterable, Mapping
from typing import TypeVar

from redis.exceptions import NoPermissionError

from pretune.cache.reading import PlanReader, batches
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import Failure
from pretune.jobs.needs import needs_job, search_effort
from pretune.jobs.store import JobStore
from pretune.producer.estimate import Estimate, Estimator
from pretune.producer.inbox import post
from pretune.producer.submit import Order, Submission, submit
from pretune.schema.family import Span
from pretune.schema.problem import Problem, problem_key
from pretune.workloads import Item
from pretune.workloads.ranges import one_span_each

K = TypeVar("K")
Calls = Mapping[Problem, float]


def best_first(estimates: Mapping[K, Estimate]) -> dict[K, Estimate]:
    """By likely saving for a second of tuning. Equals keep their order."""
    return dict(sorted(estimates.items(), key=lambda item: -item[1].worth))


def fitting(estimates: Iterable[tuple[K, Estimate]], budget_s: float) -> list[K]:
    """A job that is too long for what remains is passed over, and shorter ones take its place."""
    chosen = []
    for key, estimate in estimates:
        if estimate.tuning_s <= budget_s:
            chosen.append(key)
            budget_s -= estimate.tuning_s
    return chosen


def schedule(
    plans: PlanReader, jobs: JobStore | None, target_id: str, calls: Calls, order: Order, pytorch: str
) -> Submission:
    """What a submit would do. It writes nothing. With `jobs`, those that stand failed are left out."""
    items = one_span_each(Item(problem, per_step=count) for problem, count in calls.items())
    calls = {item.problem: item.per_step or 0 for item in items}
    submission, estimator = Submission(target_id, order), Estimator.of(plans, target_id)
    estimates: dict[str, Estimate] = {}
    for problem, (key, stored) in zip(calls, plans.by_key(target_id, map(problem_key, calls)), strict=True):
        wanted = needs_job(problem, stored, order.effort_of(key), pytorch, order.force)
        if key in estimates:
            submission.more_ranges += [problem] * wanted
            continue
        submission.problems[key], submission.outcomes[key] = problem, "tuned"
        if wanted:
            effort = search_effort(problem, stored, order.effort_of(key), pytorch, order.force)
            estimates[key] = estimator.estimate(problem, calls[problem], effort, stored)
    if jobs and not order.retry_failed:
        for keys in batches(list(estimates)):
            for key, state in zip(keys, jobs.states(keys, submission.problems), strict=True):
                if isinstance(state, Failure):
                    submission.outcomes[key], submission.failures[key] = "failed", state
                    del estimates[key]
    submission.estimates = best_first(estimates)
    chosen = fitting(submission.estimates.items(), math.inf if order.budget_s is None else order.budget_s)
    if order.budget_s is not None:  # a range's time is the hardest to foresee, so it must not keep the others out
        submission.estimates = dict(
            sorted(submission.estimates.items(), key=lambda it: isinstance(it[1].problem, Span))
        )
    submission.outcomes |= dict.fromkeys(estimates, "over_budget")
    submission.outcomes |= dict.fromkeys(chosen, "planned")
    return submission


def submit_best_first(fleet: Fleet, target_id: str, calls: Calls, order: Order) -> Submission:
    """The outcomes stay in the order given."""
    jobs = fleet.jobs(target_id)
    submission = schedule(fleet.plans, jobs, target_id, calls, order, jobs.pytorch())
    if not order.dry_run:
        chosen = submission.chosen()
        if calls and not chosen:
            fleet.plans.note_use(target_id)
        try:
            made = submit(fleet, target_id, chosen, order, submission.estimates)
        except NoPermissionError:  # the role `producer`
            made = post(fleet, target_id, chosen, order)
        submission.outcomes |= made.outcomes
        submission.ticket = made.ticket
    return submission
