"""`pretune lookup`: what the cache holds for each problem."""

from collections.abc import Sequence
from typing import Any

from rich.table import Column, Table

from pretune import settings
from pretune.cache.library import Miss, PlanReader, open_library
from pretune.cache.reading import ABSENT
from pretune.cache.targets import near_misses
from pretune.cli import options
from pretune.cli.common import choose_target, named_target, note, out, print_json
from pretune.cli.coverage import coverage, parse_coverage, percent, require_coverage
from pretune.cli.workload_options import takes_workload
from pretune.report.results import result_of
from pretune.report.rows import figures_json, item_json
from pretune.schema.problem import describe_problem
from pretune.schema.ranges import RangedRecord
from pretune.schema.record import Record
from pretune.schema.target import Target
from pretune.schema.text import printable
from pretune.workloads import Item, Workload

MOST_WRAPPED_ROWS = 500  # wrapping takes a third of a millisecond for each
_TITLES, _FIGURES = ("problem", "baseline us", "served us", "speedup", "plan", "plan id"), (1, 2, 3)


@takes_workload
def lookup(
    workload: Workload,
    target: options.Target = None,
    pool: options.Pool = None,
    min_coverage: options.MinCoverage = None,
    url: options.Url = None,
    json: options.Json = False,
) -> None:
    """Show what the cache holds for each problem."""
    config, problems, least = settings.load(url), workload.problems, parse_coverage(min_coverage)
    with open_library(config) as library:
        target_id = _target(library, named_target(config, target, pool))
        results = library.answers(target_id, problems) if target_id else [ABSENT] * len(problems)
    share = coverage(workload, results)
    if json:
        for item, found in zip(workload.items, results, strict=True):
            print_json(_row(item, target_id, found))
    else:
        _print_table(workload.items, results)
        hits = sum(isinstance(found, Record) for found in results)
        where = f" for {target_id}" if target_id else ""
        out.print(f"{hits} of {len(results)} tuned{where}, which covers {percent(share)} of the calls")
    require_coverage(share, least, target_id)


def _target(library: PlanReader, given: str | None) -> str | None:
    """None for an empty cache, in which every problem misses whatever the target."""
    known = {each.id: each.info.target for each in library.targets()}
    if given is None and not known:
        note("The cache has no plans for any target.")
        return None
    target_id = choose_target(given, known)
    if target_id not in known:
        others = near_misses(Target.parse(target_id), known.values()) or list(known)
        note(f"The cache has no plans for {target_id}." + (f" It knows {', '.join(others)}." if others else ""))
    else:
        library.note_use(target_id)
    return target_id


def _row(item: Item, target_id: str | None, found: Record | Miss) -> dict[str, Any]:
    result = result_of(item.problem, found, None)
    return {
        **item_json(item, target_id),
        "hit": isinstance(found, Record),
        **figures_json(result),
        "effort": found.evidence.effort if isinstance(found, Record) else None,
        "reason": found.reason if isinstance(found, Miss) else None,
        "ranges": result.ranges,
    }


def _print_table(items: Sequence[Item], results: Sequence[Record | Miss]) -> None:
    rows: list[tuple[str, ...]] = []
    remarks, unmeasured = [], 0
    for item, found in zip(items, results, strict=True):
        label = printable(f"{item.name}: " if item.name else "") + describe_problem(item.problem)
        if isinstance(found, Miss):
            rows.append((label, "", "", "", "not tuned" if found == ABSENT else printable(found.detail), ""))
            continue
        result = result_of(item.problem, found, None)
        if not result.is_tuned:
            rows.append((label, "", "", "", result.detail, ""))
            continue
        unmeasured += not result.is_measured
        mark = "*" if not result.is_measured else "wrong: " if found.baseline and found.baseline.wrong else ""
        times = f"{mark}{result.baseline_us:.1f}", f"{result.served_us:.1f}", f"{result.speedup:.2f}x"
        served = result.served
        within = f" (range {result.ranges[0].sizes})" if isinstance(found, RangedRecord) else ""
        rows.append((label, *times, printable(result.what_runs) + within, served.id if served else ""))
        if held := result.held_back:
            remarks.append(f"held back: {label}: {held.plan} ({held.plan_id}), {held.speedup:.2f}x with {held.option}")
    if unmeasured:
        remarks.append(f"* {unmeasured} have no measured baseline; `pretune tune` or `pretune submit` completes them")
    _print_rows(rows)
    for remark in remarks:
        print(printable(remark))


def _print_rows(rows: Sequence[tuple[str, ...]]) -> None:
    if len(rows) > MOST_WRAPPED_ROWS:
        widths = (max(map(len, column)) for column in zip(_TITLES, *rows, strict=True))
        line = "  ".join(f"{{:{'>' if place in _FIGURES else '<'}{width}}}" for place, width in enumerate(widths))
        print("\n".join(line.format(*row) for row in (_TITLES, *rows)))
        return
    figures = (Column(_TITLES[place], justify="right", no_wrap=True) for place in _FIGURES)
    problem, plan = (Column(title, overflow="fold") for title in ("problem", "plan"))
    table = Table(problem, *figures, plan, Column("plan id", no_wrap=True), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row, style=None if row[1] else "dim")
    out.print(table)
