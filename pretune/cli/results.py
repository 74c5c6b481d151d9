"""What `pretune tune` found, as a table or as JSON."""

from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text

from pretune.cli.common import out, print_json, printable
from pretune.jobs.job import Failure
from pretune.schema.plan import describe_plan, plan_id
from pretune.schema.problem import describe_problem, problem_fields, problem_key
from pretune.schema.record import Record
from pretune.schema.serving import serving
from pretune.workloads import Item

PLANS_FROM_WIDTH = 110
CPU_NOTICE = "These are NumPy's times on the cpu target. No GPU was tuned."


class TuneResult(NamedTuple):
    item: Item
    target_id: str
    outcome: Record | Failure
    cached: bool  # it was tuned before this command


def print_json_lines(results: Sequence[TuneResult]) -> None:
    for item, target_id, outcome, cached in results:
        line: dict[str, Any] = {"problem": problem_fields(item.problem), "key": problem_key(item.problem)}
        line |= {"name": item.name, "count": item.count, "target": target_id}
        if isinstance(outcome, Failure):
            line |= {"state": "failed", "reason": outcome.reason, "detail": outcome.detail}
        else:
            line |= {"state": "cached" if cached else "tuned", **_figures(outcome)}
        print_json(line)


def _figures(record: Record) -> dict[str, Any]:
    best, evidence = record.best, record.evidence
    return {
        "heuristic_us": record.heuristic_us,
        "best_us": best.time_us,
        "speedup": serving(record).speedup,
        "tflops": _tflops(record),
        "heuristic_flushed_us": record.heuristic_flushed_us,
        "best_flushed_us": best.flushed_us,
        "plan": describe_plan(best.plan),
        "plan_id": plan_id(best.plan),
        "workspace_bytes": best.workspace_bytes,
        "effort": evidence.effort,
        "seconds": evidence.seconds,
        "tried": evidence.tried,
        "rejected": evidence.rejected,
    }


def _tflops(record: Record) -> float:
    return record.problem.flops / record.best.time_us / 1e6


def print_table(results: Sequence[TuneResult]) -> None:
    """One target's results, then a summary and the failures."""
    target_id = results[0].target_id
    names = Counter(result.item.name for result in results)
    tuned = [(result.item, result.outcome) for result in results if isinstance(result.outcome, Record)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("problem", overflow="fold")
    for heading in ("heuristic us", "tuned us", "speedup", "TFLOP/s"):
        table.add_column(heading, justify="right", no_wrap=True)
    with_plans = out.width >= PLANS_FROM_WIDTH
    if with_plans:
        table.add_column("plan", overflow="fold")
    for item, record in tuned:
        speedup = Text(f"{serving(record).speedup:.2f}x", style="bold green" if serving(record).speedup >= 1.05 else "")
        times = f"{record.heuristic_us:.1f}", f"{record.best.time_us:.1f}"
        rate = f"{_tflops(record):.{1 if _tflops(record) >= 10 else 3}f}"
        plan = [describe_plan(record.best.plan, brief=True)] if with_plans else []
        table.add_row(_label(item, names), *times, speedup, rate, *plan)
    print(f"Target {target_id}")
    if tuned:
        out.print(table)
        before = sum(item.count * record.heuristic_us for item, record in tuned)
        after = sum(item.count * record.best.time_us for item, record in tuned)
        mean = geometric_mean(serving(record).speedup for _, record in tuned)
        print(f"Geometric mean speedup {mean:.2f}x. With counts, {before / 1e3:.3f} ms becomes {after / 1e3:.3f} ms.")
    cached = sum(result.cached for result in results)
    print(f"{len(tuned) - cached} tuned, {cached} already tuned, {len(results) - len(tuned)} failed.")
    for result in results:
        if isinstance(result.outcome, Failure):
            print(f"failed: {_label(result.item, names)}: {printable(result.outcome.summary)}")
    if target_id == "cpu":
        print(CPU_NOTICE)


def _label(item: Item, names: Counter[str]) -> str:
    """The name alone only where it tells the problem from the others."""
    if item.name and names[item.name] == 1:
        return printable(item.name)
    return (f"{printable(item.name)}: " if item.name else "") + describe_problem(item.problem)
