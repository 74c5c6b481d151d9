"""What one `pretune tune` found, as rows and as JSON lines."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pretune.jobs.job import Failure
from pretune.report.results import Result, result_of
from pretune.report.rows import Row, figures_json, item_json, rows_of
from pretune.schema.record import Record
from pretune.workloads import Item


class TuneResult(NamedTuple):
    item: Item
    target_id: str
    outcome: Record | Failure | None  # None if the budget left it untuned
    cached: bool  # it was tuned before this command


def result_rows(results: Sequence[TuneResult]) -> list[Row]:
    """A row for each result. All must be of the same target."""
    rows = rows_of([result.item for result in results])
    for row, (item, _, outcome, _) in zip(rows, results, strict=True):
        if isinstance(outcome, Failure):
            row.results.append(Result("failed", outcome.summary))
        elif outcome is None:
            row.results.append(Result("untuned"))
        else:
            row.results.append(result_of(item.problem, outcome, None))
    return rows


def json_line(tuned: TuneResult) -> dict[str, Any]:
    item, target_id, outcome, cached = tuned
    line = item_json(item, target_id)
    if outcome is None:
        return line | {"state": "left"}
    if isinstance(outcome, Failure):
        return line | {"state": "failed", "reason": outcome.reason, "detail": outcome.detail}
    result = result_of(item.problem, outcome, None)
    line |= {"state": "cached" if cached else "tuned"} | figures_json(result)
    line |= {"ranges": result.ranges} if result.ranges else {}
    return line | {name: getattr(outcome.evidence, name) for name in ("effort", "seconds", "tried", "rejected")}
