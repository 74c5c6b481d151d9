"""The report as one HTML page that loads nothing else."""

import base64
import hashlib
import heapq
from html import escape
from importlib.resources import files
from string import Template

import msgspec
from msgspec.structs import replace

from pretune.report.findings import Findings, Row
from pretune.report.units import duration

MAX_ROWS = 10_000
_SCRIPTS = ("parts.js", "plots.js", "table.js", "page.js")


def render_page(findings: Findings) -> str:
    assets = files(__package__)
    script = "\n".join(assets.joinpath(name).read_text("utf-8") for name in _SCRIPTS)
    headline, summary = lead(findings)
    # With no "<" in the data, nothing in it can close or confuse its script element.
    data = msgspec.json.encode(_within_limit(findings)).decode().replace("<", "\\u003c")
    return Template(assets.joinpath("page.html").read_text("utf-8")).substitute(
        workload=escape(", ".join(findings.workload) or "All tuned problems"),
        target=escape(findings.totals[0].target),
        headline=escape(headline),
        summary=escape(summary),
        style=assets.joinpath("page.css").read_text("utf-8"),
        data=data,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def lead(findings: Findings) -> tuple[str, str]:
    """The headline, and the sentence under it."""
    totals, problems = findings.totals[0], len(findings.problems)
    if totals.speedup is None:
        return "Nothing is tuned yet", f"None of the {problems:,} problems has a plan on {totals.target}."
    tuned = totals.statuses["tuned"]
    verb = "saved" if totals.saved_us >= 0 else "lost"
    summary = (
        f"{f'{tuned:,} of {problems:,}' if tuned < problems else f'{tuned:,}'} "
        f"{'problem' if problems == 1 else 'problems'} tuned: {duration(totals.best_us)} a step, against "
        f"{duration(totals.heuristic_us)} with the heuristic's plans. "
        + ("Each is weighted by its calls per step." if findings.workload else "With no workload, each counts once.")
    )
    if totals.target == "cpu":
        summary += " These are NumPy times on a CPU, and say nothing about a GPU."
    return f"{duration(abs(totals.saved_us))} {verb} per step", summary


def _within_limit(findings: Findings) -> Findings:
    if len(findings.problems) <= MAX_ROWS:
        return findings

    def weight(row: Row) -> tuple[bool, float]:
        failed = any(result.status == "failed" for result in row.results)
        return failed, row.count * max(result.heuristic_us or 0 for result in row.results)

    note = (
        f"The plots and tables hold {MAX_ROWS:,} of {len(findings.problems):,} problems: failures, then those that "
        "take longest. The totals count all of them, and the CSV and JSON reports list all."
    )
    return replace(
        findings, problems=heapq.nlargest(MAX_ROWS, findings.problems, weight), notes=[note, *findings.notes]
    )
