"""The report as CSV: one row for each problem and target."""

import csv
import io
import re

from pretune.report.findings import Findings, Row
from pretune.report.results import Result

COLUMNS = (
    *("target", "name", "problem", "count", "status", "heuristic_us", "best_us", "speedup", "saved_us_per_step"),
    *("tflops", "roofline_fraction", "workspace_bytes", "plan", "plan_id", "key", "detail"),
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
    if result.heuristic_us is None or result.best_us is None:
        return values
    return values | {
        "heuristic_us": result.heuristic_us,
        "best_us": result.best_us,
        "speedup": result.speedup,
        "saved_us_per_step": row.count * (result.heuristic_us - result.best_us),
        "tflops": result.tflops,
        "roofline_fraction": result.roofline and result.roofline.fraction,
        "workspace_bytes": result.plans[0].workspace_bytes,
        "plan": result.plans[0].plan,
        "plan_id": result.plans[0].id,
    }


def _cell(value: object) -> object:
    if isinstance(value, str):
        # A spreadsheet runs a cell that starts like a formula, and one set to other separators splits at those.
        return re.sub(r"(^|[;\t])(?=" + _FORMULA.pattern + ")", r"\1'", value)
    return float(f"{value:.6g}") if isinstance(value, float) else value
