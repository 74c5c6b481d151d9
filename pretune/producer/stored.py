"""Work that is named by a target's records, in place of a workload."""

from pretune.cache.reading import PlanReader
from pretune.jobs.needs import is_incomplete
from pretune.schema.errors import BadInput
from pretune.schema.problem import Problem, problem_key
from pretune.schema.ranges import problems_of
from pretune.schema.record import EFFORTS, Effort
from pretune.workloads import Item, Workload


def incomplete(plans: PlanReader, target_id: str, pytorch: str) -> dict[Problem, float]:
    """The problems whose records need completing, with their calls."""
    pairs = ((problem, record) for record in plans.records(target_id) for problem in problems_of(record))
    return {problem: record.calls or 1 for problem, record in pairs if is_incomplete(problem, record, pytorch)}


def workload_of(plans: PlanReader, target_id: str) -> tuple[Workload, dict[str, Effort]]:
    """The target's problems with the calls that they were tuned for, and each one's effort by its key."""
    items, efforts = [], {}
    for record in plans.records(target_id):
        for problem in (problems := problems_of(record)):
            calls = (record.calls or 1) / len(problems)
            items.append(Item(problem, count=max(1, round(calls)), per_step=calls if calls % 1 else None))
        made_with = (record.evidence.effort, *(held.effort for held in record.ranges))
        efforts[problem_key(record.problem)] = max(made_with, key=EFFORTS.index)
    if not items:
        raise BadInput(f"{target_id} has no records; `pretune status` lists the targets")
    if any(item.per_step for item in items):  # only calls in a step can be fractions
        for item in items:
            item.per_step = item.per_step or item.count
    return Workload(sorted(items, key=lambda item: -(item.per_step or item.count))), efforts
