"""All that a report says, whatever its format. As JSON it is the `--json` output."""

from collections.abc import Sequence

import msgspec

from pretune import __version__
from pretune.cache.library import PlanReader
from pretune.report.job_states import add_job_states, failed_problems
from pretune.report.results import result_of, target_info
from pretune.report.rows import Row, rows_of
from pretune.report.totals import TargetComparison, Totals, compare_targets, totals_of
from pretune.workloads import Item, Workload
from pretune.workloads.ranges import one_span_each


class Findings(msgspec.Struct, kw_only=True):
    version: int = 1
    tuner: str = __version__
    workload: tuple[str, ...]  # empty for a report of the whole cache, in which each problem counts once
    notes: list[str]
    totals: list[Totals]
    comparison: TargetComparison | None
    problems: list[Row]


def gather(
    library: PlanReader, target_ids: Sequence[str], workload: Workload | None, queue_url: str | None
) -> Findings:
    find = library.answers if workload else library.get_many
    workload = workload or _whole_cache(library, target_ids, queue_url)
    problems = workload.problems
    rows = rows_of(workload.items)
    totals = []
    for index, target_id in enumerate(target_ids):
        ceilings = target_info(library, target_id).ceilings
        stored = zip(problems, find(target_id, problems), strict=True)
        results = [result_of(problem, found, ceilings) for problem, found in stored]
        add_job_states(queue_url, target_id, problems, results)
        for row, result in zip(rows, results, strict=True):
            row.results.append(result)
        totals.append(totals_of(target_id, ceilings, rows, index))
    return Findings(
        workload=workload.sources,
        notes=workload.notes,
        totals=totals,
        comparison=compare_targets(target_ids, rows) if len(target_ids) == 2 else None,
        problems=rows,
    )


def _whole_cache(library: PlanReader, target_ids: Sequence[str], queue_url: str | None) -> Workload:
    problems, notes = [], []
    for target_id in target_ids:
        readable = [record.problem for record in library.records(target_id)]
        if unreadable := len(library.keys(target_id)) - len(readable):
            kinds = "damaged, untrusted or from a later release"
            notes.append(f"{target_id}: left out {unreadable} records that are {kinds}")
        problems += readable + failed_problems(queue_url, target_id)
    return Workload(one_span_each(map(Item, dict.fromkeys(problems))), notes)
