"""What `pretune explain` knows of a problem, and that as JSON."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from pretune.backends.devices import NoGpu
from pretune.cache.library import PlanReader
from pretune.ops.table import deviceless_heuristics
from pretune.report.job_states import add_job_states
from pretune.report.results import Result, result_of, target_info
from pretune.report.rows import item_json
from pretune.schema.errors import PlanError
from pretune.schema.family import Span
from pretune.schema.fusion import Fusion, can_fuse
from pretune.schema.plan import Plan, describe_plan
from pretune.schema.problem import Problem
from pretune.schema.record import Record
from pretune.schema.target import TargetInfo
from pretune.workloads import Item, Workload


class Explanation(NamedTuple):
    item: Item
    target_id: str
    result: Result
    fusion: Fusion | None
    instant: list[Plan] | None  # what the op's library proposes without a GPU; None if it cannot be asked

    def as_json(self) -> dict[str, Any]:
        return {
            **item_json(self.item, self.target_id),
            "hit": self.result.is_tuned,
            **msgspec.structs.asdict(self.result),
            "fusion": self.fusion,
            "instant_heuristics": None if self.instant is None else [describe_plan(plan) for plan in self.instant],
        }


def explanations(
    library: PlanReader, target_id: str, workload: Workload, queue_url: str | None, note: Callable[[str], None]
) -> Iterator[Explanation]:
    info, problems = target_info(library, target_id), workload.problems
    stored = library.answers(target_id, problems)
    results = [result_of(problem, found, info.ceilings) for problem, found in zip(problems, stored, strict=True)]
    add_job_states(queue_url, target_id, problems, results)
    can_ask = info.device_properties is not None
    for item, found, result in zip(workload.items, stored, results, strict=True):
        problem = item.problem.typical if isinstance(item.problem, Span) else item.problem
        record = found if isinstance(found, Record) and found.plans and problem is item.problem else None
        fusion = can_fuse(problem, info.target, record) if problem.fused else None
        try:
            instant = _instant_heuristics(problem, info) if can_ask else None
        except NoGpu as error:
            instant, can_ask = None, False
            note(f"instant heuristics are not listed: {error}")
        yield Explanation(item, target_id, result, fusion, instant)


def _instant_heuristics(problem: Problem, info: TargetInfo) -> list[Plan] | None:
    try:
        return deviceless_heuristics(problem, info)
    except PlanError:
        return []
