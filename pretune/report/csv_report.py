"""The report as CSV: one row for each problem and target."""

import csv
import io
import re

from pretune.report.findings import Findings
from pretune.report.reasons import limit_for
from pretune.report.results import Result
from pretune.report.rows import Row

COLUMNS = (
    *("target", "name", "problem", "count", "status", "heuristic_us", "best_us", "speedup", "saved_us_per_step"),
    *("tflops", "roofline_fraction", "workspace_bytes", "plan", "plan_id", "key", "detail"),
    *("per_step", "baseline", "baseline_version", "baseline_wrong", "baseline_us", "served_us", "saved_us"),
    *("served_plan", "served_plan_id", "rate", "rate_unit", "held_back_plan", "held_back_us", "held_back_limit"),
    "ranges",
)
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def render_csv(findings: Findings) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS)
    writer.writeheader()
    for row in findings.problems:
        for totals, result in zip(findings.totals, row.results, strict=True):
            writer.writerow({name: _cell(value) for name, value in _values(totals.target, row, result).items()})
    return text.getvalue()


def _values(target: str, row: Row, result: Result) -> dict[str, object]:
    values: dict[str, object] = {"target": target, "name": row.name, "problem": row.description, "count": row.count}
    values |= {"status": result.status, "key": row.key, "detail": result.detail.partition("\n")[0]}
    values |= {"per_step": row.per_step}
    if result.baseline is None:
        return values
    if served := result.served:
        values |= {"served_plan": served.plan, "served_plan_id": served.id}
    if best := next(iter(result.plans), None):
        values |= {"workspace_bytes": best.workspace_bytes, "plan": best.plan, "plan_id": best.id}
    if held := result.held_back:
        values |= {"held_back_plan": held.plan, "held_back_us": held.time_us}
        values |= {"held_back_limit": limit_for(held.workspace_bytes)}
    figures = ("heuristic_us", "best_us", "speedup", "tflops", "baseline_us", "served_us", "rate", "rate_unit")
    return values | {
        **{name: getattr(result, name) for name in figures},
        "saved_us": bool(row.calls) * row.count * result.saved_us,
        "saved_us_per_step": None if row.per_step is None else row.calls * result.saved_us,
        "roofline_fraction": result.roofline and result.roofline.fraction,
        "ranges": "; ".join(f"{each.sizes}: {each.plan}" for each in result.ranges),
        "baseline": result.baseline.source,
        "baseline_version": result.baseline.version,
        "baseline_wrong": result.baseline.wrong,
    }


def _cell(value: object) -> object:
    if isinstance(value, str):
        # A spreadsheet runs a cell that starts like a formula, and one set to other separators splits at those.
        return re.sub(r"(^|[;\t])(?=" + _FORMULA.pattern + ")", r"\1'", value)
    return float(f"{value:.6g}") if isinstance(value, float) else value
