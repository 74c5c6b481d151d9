"""`pretune lookup`: what the cache holds for each problem."""

from collections.abc import Sequence
from typing import Any

from rich.table import Column, Table

from pretune import settings
from pretune.cache.library import Miss, PlanReader, open_library
from pretune.cache.reading import ABSENT
from pretune.cache.targets import near_misses
from pretune.cli.common import JsonOption, TargetOption, UrlOption, choose_target, note, out, print_json, printable
from pretune.cli.workload_options import takes_workload
from pretune.schema.plan import describe_plan, plan_id
from pretune.schema.problem import describe_problem, problem_fields, problem_key
from pretune.schema.record import Record
from pretune.schema.serving import serving
from pretune.schema.target import Target
from pretune.workloads import Item, Workload


@takes_workload
def lookup(workload: Workload, target: TargetOption = None, url: UrlOption = None, json: JsonOption = False) -> None:
    """Show what the cache holds for each problem."""
    problems = workload.problems
    with open_library(settings.load(url)) as library:
        target_id = _target(library, target)
        results = library.get_many(target_id, problems) if target_id else [ABSENT] * len(problems)
    if json:
        for item, found in zip(workload.items, results, strict=True):
            print_json(_row(item, target_id, found))
    else:
        out.print(_table(workload.items, results))
        hits = sum(isinstance(found, Record) for found in results)
        out.print(f"{hits} of {len(results)} tuned" + (f" for {target_id}" if target_id else ""))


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
    return target_id


def _row(item: Item, target_id: str | None, found: Record | Miss) -> dict[str, Any]:
    record = found if isinstance(found, Record) else None
    return {
        "problem": problem_fields(item.problem),
        "name": item.name,
        "key": problem_key(item.problem),
        "target": target_id,
        "hit": record is not None,
        "best_us": record and record.best.time_us,
        "heuristic_us": record and record.heuristic_us,
        "speedup": record and serving(record).speedup,
        "plan": record and describe_plan(record.best.plan),
        "plan_id": record and plan_id(record.best.plan),
        "effort": record and record.evidence.effort,
        "reason": found.reason if isinstance(found, Miss) else None,
    }


def _table(items: Sequence[Item], results: Sequence[Record | Miss]) -> Table:
    figures = (Column(title, justify="right", no_wrap=True) for title in ("heuristic us", "tuned us", "speedup"))
    problem, plan = (Column(title, overflow="fold") for title in ("problem", "plan"))
    table = Table(problem, *figures, plan, Column("plan id", no_wrap=True), box=None, pad_edge=False)
    for item, found in zip(items, results, strict=True):
        label = printable(f"{item.name}: " if item.name else "") + describe_problem(item.problem)
        if isinstance(found, Miss):
            table.add_row(label, "", "", "", "not tuned" if found == ABSENT else printable(found.detail), style="dim")
        else:
            best = found.best
            times = f"{found.heuristic_us:.1f}", f"{best.time_us:.1f}", f"{serving(found).speedup:.2f}x"
            table.add_row(label, *times, printable(describe_plan(best.plan, brief=True)), plan_id(best.plan))
    return table
