"""Saying what tuning is likely to take, and what a budget leaves."""

from collections.abc import Iterator
from typing import Any

from pretune.cli.common import figures_table, out
from pretune.producer.estimate import Estimate
from pretune.producer.submit import Submission
from pretune.report.units import counted, figure, share
from pretune.schema.problem import describe_problem, problem_fields
from pretune.schema.text import printable
from pretune.workloads import Workload

JOBS_SHOWN = 200


def gpu_time(seconds: float) -> str:
    scale, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 300 else (1, "s")
    return f"{figure(float(f'{seconds / scale:.2g}'))} {unit}"


def estimate_line(submission: Submission) -> str:
    chosen = _jobs(submission)
    return f"{submission.target_id}: {counted(len(chosen), 'job')}, about {gpu_time(_seconds(chosen))} of GPU time"


def left_lines(submission: Submission) -> Iterator[str]:
    """One if the budget leaves anything."""
    chosen, left = _jobs(submission), _jobs(submission, left=True)
    if left:
        saving_us = sum(each.saving_us for each in left)
        whole_us = sum(each.saving_us for each in submission.estimates.values())
        part = f", with {share(saving_us, whole_us)} of the likely saving" if whole_us else ""
        cost = f"{counted(len(left), 'job')}, about {gpu_time(_seconds(left))} of GPU time"
        hint = "" if chosen else f"; the shortest takes about {gpu_time(min(each.tuning_s for each in left))}"
        yield f"{submission.target_id}: the budget leaves {cost}{part}{hint}"


def estimate_fields(submission: Submission) -> dict[str, Any]:
    chosen, left = _jobs(submission), _jobs(submission, left=True)
    return {"estimated_seconds": round(_seconds(chosen), 3), "left_seconds": round(_seconds(left), 3)}


def job_lines(submission: Submission, workload: Workload | None) -> Iterator[dict[str, Any]]:
    """A dry run's jobs in the order of work, then those that the budget leaves."""
    names = {item.problem: item.name for item in workload.items} if workload else {}
    for outcome, state in (("planned", "planned"), ("over_budget", "left")):
        for key, (problem, calls, tuning_s, _) in submission.estimates.items():
            if submission.outcomes[key] == outcome:
                line = {"problem": problem_fields(problem), "key": key, "name": names.get(problem, ""), "calls": calls}
                yield line | {"target": submission.target_id, "state": state, "estimated_seconds": round(tuning_s, 3)}


def print_dry_run(submission: Submission, workload: Workload | None) -> None:
    names = {item.problem: item.name for item in workload.items} if workload else {}
    chosen = _jobs(submission)
    table = figures_table(["name", "problem"], ["calls", "GPU time"])
    for problem, calls, tuning_s, _ in chosen[:JOBS_SHOWN]:
        table.add_row(printable(names.get(problem, "")), describe_problem(problem), figure(calls), gpu_time(tuning_s))
    if chosen:
        out.print(table)
    if len(chosen) > JOBS_SHOWN:
        print(f"and {len(chosen) - JOBS_SHOWN:,} more, which --json lists")
    counts = submission.counts
    failed = f", {counts['failed']} failed before (see --retry-failed)" if counts["failed"] else ""
    print(f"{estimate_line(submission)}; {counts['tuned']} already tuned{failed}", *left_lines(submission), sep="\n")


def _jobs(submission: Submission, *, left: bool = False) -> list[Estimate]:
    """Those within the budget, or those that it leaves."""
    return [each for key, each in submission.estimates.items() if (submission.outcomes[key] == "over_budget") == left]


def _seconds(estimates: list[Estimate]) -> float:
    return sum(estimate.tuning_s for estimate in estimates)
