"""The report as one HTML page that loads nothing else."""

import base64
import hashlib
import heapq
import re
import shlex
from html import escape
from importlib.resources import files
from string import Template

import msgspec
from msgspec.structs import replace

from pretune.report.findings import Findings
from pretune.report.rows import Row
from pretune.report.summary import summarize
from pretune.report.units import counted, share
from pretune.schema.problem import op_plural

MAX_ROWS = 10_000
_SCRIPTS = ("parts.js", "bars.js", "roofline.js", "ranges.js", "details.js", "table.js", "page.js")
_CPU_NOTICE = "These are NumPy times on a CPU, and say nothing about a GPU."


def render_page(findings: Findings) -> str:
    assets = files(__package__)
    script = "\n".join(assets.joinpath(name).read_text("utf-8") for name in _SCRIPTS)
    target_id = findings.totals[0].target
    headline, sentences, caveats = summarize(findings.totals[0], of_workload=bool(findings.workload))
    caveats = [*_next_step(findings), *caveats]
    ops = {op: op_plural(op) for op in sorted({row.problem["op"] for row in findings.problems})}
    # With no "<" in the data, nothing in it can close or confuse its script element.
    data = msgspec.json.encode({"findings": _cut_to_max_rows(findings), "ops": ops}).decode().replace("<", "\\u003c")
    return Template(assets.joinpath("page.html").read_text("utf-8")).substitute(
        workload=escape(", ".join(findings.workload) or "Everything in the cache"),
        target=escape(target_id),
        headline=escape(headline),
        summary=escape(" ".join(sentences + [_CPU_NOTICE] * (target_id == "cpu"))),
        caveats="".join(f"<li>{_escape_with_code_spans(caveat)}</li>" for caveat in caveats),
        style=assets.joinpath("page.css").read_text("utf-8"),
        data=data,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _next_step(findings: Findings) -> list[str]:
    totals = findings.totals[0]
    if not (findings.workload and (untuned := totals.statuses.get("untuned"))):
        return []
    command = ["pretune", "tune", *findings.workload, *["--device", "cpu"] * (totals.target == "cpu")]
    return [
        f"Next, tune the {counted(untuned, 'untuned problem')}: `{shlex.join(command)}`"
        f" on {totals.target}, with the workload's options. Until then the figures cover only "
        f"{share(totals.tuned_calls, totals.calls)} of the calls."
    ]


def _escape_with_code_spans(text: str) -> str:
    return re.sub(r"`(.*?)`", r"<code>\1</code>", escape(text))


def _cut_to_max_rows(findings: Findings) -> Findings:
    if len(findings.problems) <= MAX_ROWS:
        return findings

    def weight(row: Row) -> tuple[bool, float]:
        failed = any(result.status == "failed" for result in row.results)
        return failed, row.calls * max(result.baseline_us or 0 for result in row.results)

    note = (
        f"The plots and tables hold {MAX_ROWS:,} of {len(findings.problems):,} problems: failures, then those that "
        "take longest. The totals count all of them, and the CSV and JSON reports list all."
    )
    return replace(
        findings, problems=heapq.nlargest(MAX_ROWS, findings.problems, weight), notes=[note, *findings.notes]
    )
