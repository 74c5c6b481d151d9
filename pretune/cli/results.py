"""Printing what `pretune tune` found, as a table or as JSON."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from pretune.cli.common import figures_table, out, print_json
from pretune.report.results import Result
from pretune.report.rows import Row
from pretune.report.summary import summarize
from pretune.report.totals import totals_of
from pretune.report.tune_results import TuneResult, json_line, result_rows
from pretune.report.units import figure
from pretune.schema.text import printable

PLANS_FROM_WIDTH = 110
CPU_NOTICE = "These are NumPy's times on the cpu target. No GPU was tuned."


def print_json_lines(results: Sequence[TuneResult]) -> None:
    for result in results:
        print_json(json_line(result))


def print_table(results: Sequence[TuneResult]) -> None:
    """One target's results, then a summary and the failures."""
    rows = result_rows(results)
    totals = totals_of(results[0].target_id, None, rows)
    summary = summarize(totals, of_workload=True)
    print(f"Target {totals.target}")
    if totals.problems:
        out.print(_table([row for row in rows if row.results[0].is_tuned]))
        print(f"{summary.headline}.", *summary.sentences, *summary.caveats, sep="\n")
    for row in rows:
        if held := row.results[0].held_back:
            print(f"held back: {printable(row.label)}: {held.plan}, {held.speedup:.2f}x with {held.option}")
    cached = sum(result.cached for result in results)
    left = sum(result.outcome is None for result in results)
    ending = f"{len(results) - totals.problems - left} failed" + (f", {left} left by the budget" if left else "")
    print(f"{totals.problems - cached} tuned, {cached} already tuned, {ending}.")
    for row in rows:
        if row.results[0].status == "failed":
            print(f"failed: {printable(row.label)}: {printable(row.results[0].detail)}")
    if totals.target == "cpu":
        print(CPU_NOTICE)


def _table(rows: Sequence[Row]) -> Table:
    table = figures_table(["problem"], ["baseline us", "served us", "speedup", "rate"])
    with_plans = out.width >= PLANS_FROM_WIDTH
    if with_plans:
        table.add_column("plan", overflow="fold")
    for row in rows:
        result = row.results[0]
        wrong = "wrong: " if result.baseline and result.baseline.wrong else ""
        times = f"{wrong}{result.baseline_us:.1f}", f"{result.served_us:.1f}"
        rate = f"{figure(result.rate or 0)} {result.rate_unit}"
        plan = [result.what_runs] if with_plans else []
        table.add_row(printable(row.label), *times, _speedup(result), rate, *plan)
    return table


def _speedup(result: Result) -> Text:
    if not result.is_measured:
        return Text(f"({result.speedup:.2f}x heuristic)")
    return Text(f"{result.speedup:.2f}x", style="bold green" if (result.speedup or 1) >= 1.05 else "")
