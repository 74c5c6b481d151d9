"""All that a report says, whatever its format. As JSON it is the `--json` output."""

from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

import msgspec

from pretune import __version__
from pretune.cache.library import PlanReader
from pretune.report.results import Result, add_job_states, failed_problems, result_of, target_info
from pretune.schema.problem import describe_problem, moved_bytes, problem_fields, problem_key
from pretune.schema.target import Ceilings, Target
from pretune.workloads import Item, Workload

NOISE = 0.03  # two targets' times that differ by less count as the same


class Row(msgspec.Struct):
    key: str
    name: str
    count: int
    problem: dict[str, Any]
    description: str
    flops: int
    moved_bytes: int
    results: list[Result]  # one for each target


class Totals(msgspec.Struct):
    """One target's figures. Times are per step, and cover the tuned problems only."""

    target: str
    ceilings: Ceilings | None
    statuses: dict[str, int]
    heuristic_us: float
    best_us: float
    saved_us: float
    speedup: float | None
    geomean_speedup: float | None
    tuning_s: float


class TargetComparison(msgspec.Struct):
    """The second target against the first, over the problems that both have tuned."""

    differences: list[str]
    common: int
    first_us: float
    second_us: float
    slower: int
    faster: int
    missing: int  # tuned on the first only
    noise: float = NOISE


class Findings(msgspec.Struct, kw_only=True):
    version: int = 1
    tuner: str = __version__
    workload: tuple[str, ...]  # empty for a report of the whole cache, in which each problem counts once
    notes: list[str]
    totals: list[Totals]
    comparison: TargetComparison | None
    problems: list[Row]


def gather(library: PlanReader, target_ids: Sequence[str], workload: Workload | None, url: str | None) -> Findings:
    """`url` is the Redis that holds the jobs, if there is one."""
    workload = workload or _everything(library, target_ids, url)
    problems = workload.problems
    rows = [_row(item) for item in workload.items]
    totals = []
    for target_id in target_ids:
        ceilings = target_info(library, target_id).ceilings
        stored = zip(problems, library.by_key(target_id, (row.key for row in rows)), strict=True)
        results = [result_of(problem, found, ceilings) for problem, (_, found) in stored]
        add_job_states(url, target_id, problems, results)
        for row, result in zip(rows, results, strict=True):
            row.results.append(result)
        totals.append(_totals(target_id, ceilings, rows))
    comparison = _compare(target_ids, rows) if len(target_ids) == 2 else None
    return Findings(
        workload=workload.sources, notes=workload.notes, totals=totals, comparison=comparison, problems=rows
    )


def _everything(library: PlanReader, target_ids: Sequence[str], url: str | None) -> Workload:
    problems, notes = [], []
    for target_id in target_ids:
        readable = [record.problem for record in library.records(target_id)]
        if unreadable := len(library.keys(target_id)) - len(readable):
            notes.append(f"{target_id}: left out {unreadable} records that are damaged or from a later release")
        problems += readable + failed_problems(url, target_id)
    return Workload([Item(problem) for problem in dict.fromkeys(problems)], notes)


def _row(item: Item) -> Row:
    problem = item.problem
    about = problem_fields(problem), describe_problem(problem), problem.flops, moved_bytes(problem)
    return Row(problem_key(problem), item.name, item.count, *about, [])


def _totals(target_id: str, ceilings: Ceilings | None, rows: Sequence[Row]) -> Totals:
    results = [(row.count, row.results[-1]) for row in rows]
    heuristic_us = sum(count * (result.heuristic_us or 0.0) for count, result in results)
    best_us = sum(count * (result.best_us or 0.0) for count, result in results)
    speedups = [result.speedup for _, result in results if result.speedup]
    return Totals(
        target_id,
        ceilings,
        dict(Counter(result.status for _, result in results)),
        heuristic_us,
        best_us,
        saved_us=heuristic_us - best_us,
        speedup=heuristic_us / best_us if speedups else None,
        geomean_speedup=geometric_mean(speedups) if speedups else None,
        tuning_s=sum(result.evidence.seconds for _, result in results if result.evidence),
    )


def _compare(target_ids: Sequence[str], rows: Sequence[Row]) -> TargetComparison:
    times = [(row.count, row.results[0].best_us, row.results[1].best_us) for row in rows]
    both = [(count, first, second) for count, first, second in times if first and second]
    return TargetComparison(
        Target.parse(target_ids[0]).differences(Target.parse(target_ids[1])),
        common=len(both),
        first_us=sum(count * first for count, first, _ in both),
        second_us=sum(count * second for count, _, second in both),
        slower=sum(second > first * (1 + NOISE) for _, first, second in both),
        faster=sum(first > second * (1 + NOISE) for _, first, second in both),
        missing=sum(bool(first and not second) for _, first, second in times),
    )
