"""`pretune submit`: queue problems for the fleet."""

import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any

import typer
from redis import RedisError

from pretune.cli import options
from pretune.cli.common import interrupt_on_sigterm, note, print_json
from pretune.cli.estimates import estimate_fields, estimate_line, job_lines, left_lines, print_dry_run
from pretune.cli.options import parse_budget, parse_limit
from pretune.cli.progress import showing_progress
from pretune.cli.workload_options import takes_optional_workload
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import Priority
from pretune.monitoring.overview import overview
from pretune.producer.api import Producer, SubmitOptions, make_order
from pretune.producer.batch import Batch, WaitTimeout
from pretune.producer.destinations import Destinations
from pretune.producer.follow import Progress
from pretune.producer.misses import submit_misses, with_budget
from pretune.producer.submit import Order, Submission
from pretune.schema.errors import BadInput
from pretune.schema.problem import describe_problem
from pretune.schema.text import printable
from pretune.worker.logs import start_logging
from pretune.workloads import Workload
from pretune.workloads.ranges import to_tune

FOLLOW_EVERY_S = 2
FOLLOW_MOST = 100  # misses looked at in a round: few are queued at a time, so a new favourite does not wait long
FOLLOW_GPU_HOURS = 4.0
FAILURES_SHOWN = 20
_WORDS = {
    "queued": "queued",
    "waiting": "already queued",
    "tuned": "already tuned",
    "failed": "failed before (see --retry-failed)",
    "over_budget": "over today's budget",
}


@takes_optional_workload
def submit(
    workload: Workload | None,
    target: options.Targets = None,
    pool: options.Pools = None,
    effort: options.SearchEffort = None,
    workspace_limit: options.Workspace = None,
    priority: Annotated[
        Priority | None,
        typer.Option(case_sensitive=False, help="By default normal; bulk with --from-target or --complete."),
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return when every job has ended.")] = False,
    timeout: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="With --wait, exit with 1 after this long.")
    ] = None,
    wait_for_target: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Wait this long for a target to be registered.")
    ] = 0,
    retry_failed: options.Retry = False,
    force: options.Force = False,
    from_target: options.FromTarget = None,
    complete: options.Complete = False,
    misses: Annotated[bool, typer.Option("--misses", help="Submit what runtimes missed.")] = False,
    follow: Annotated[bool, typer.Option("--follow", help="Go on submitting misses until stopped.")] = False,
    min_calls: Annotated[int, typer.Option(min=1, metavar="N", help="Leave misses with fewer calls.")] = 1,
    gpu_hours: Annotated[
        float | None, typer.Option(min=0, metavar="H", help="Daily GPU time for a target's misses; 4 with --follow.")
    ] = None,
    url: options.Url = None,
    as_json: options.Json = False,
    budget: options.Budget = None,
    dry_run: options.DryRun = False,
) -> None:
    """Queue what is neither tuned nor queued, by default for every target that has had a worker in the last 7 days."""
    sources = sum((workload is not None, misses, from_target is not None, complete))
    if sources > 1 or not (sources or retry_failed):
        raise BadInput("give one of WORKLOAD, --misses, --from-target and --complete, or --retry-failed alone")
    if force and (misses or not sources):
        raise BadInput("--force goes with a WORKLOAD, --from-target or --complete")
    if not misses and (follow or min_calls > 1 or gpu_hours is not None):
        raise BadInput("--follow, --min-calls and --gpu-hours go with --misses")
    if follow and (wait or retry_failed or dry_run or budget is not None):
        raise BadInput("--follow never ends, so it does not go with --wait, --retry-failed, --dry-run or --budget")
    if dry_run and wait:
        raise BadInput("--dry-run queues nothing to --wait for")
    if timeout is not None and not (wait and timeout >= 0):
        raise BadInput("--timeout takes a number of seconds, and goes with --wait")
    asked = SubmitOptions(
        target=target,
        pool=pool,
        effort=effort,
        priority=priority,
        workspace_limit=parse_limit(workspace_limit),
        retry_failed=retry_failed,
        wait_for_target=wait_for_target,
        budget=parse_budget(budget),
        force=force,
    )
    destinations, workload = Destinations.named(target, pool), workload and to_tune(workload)
    budgeted = with_budget(make_order(asked), FOLLOW_GPU_HOURS if gpu_hours is None else gpu_hours)
    asked["dry_run"] = dry_run

    interrupt_on_sigterm()  # a container's first process ignores a signal that it has no handler for
    with Producer(url) as producer:
        if follow:
            return _follow(producer.fleet, destinations, budgeted, min_calls, as_json)
        if misses:
            _tell_mismatches(producer.fleet, set())
            batch = producer.submit_misses(min_calls, gpu_hours, **asked)
        elif from_target is not None:
            batch = producer.submit_from(from_target, **asked)
        elif workload is not None:
            batch = producer.submit(workload, **asked)
        else:
            batch = producer.complete(**asked) if complete else producer.retry_failed(**asked)
        for line in batch.notes:
            note(line)
        if dry_run:
            return _show_dry_run(batch.submissions, workload, as_json)
        for submission in () if as_json else batch.submissions:
            print(_line(submission), flush=True)
            if budget is not None:
                print(estimate_line(submission), *(() if wait else left_lines(submission)), sep="\n", flush=True)
        if wait:
            _wait(producer.fleet, batch, timeout, as_json)
        elif as_json:
            print_json({"targets": list(map(_summary, batch.submissions))})


def _show_dry_run(submissions: Sequence[Submission], workload: Workload | None, as_json: bool) -> None:
    if as_json:
        rows = [_summary(each) | {"jobs": list(job_lines(each, workload))} for each in submissions]
        print_json({"targets": rows})
    for submission in () if as_json else submissions:
        print_dry_run(submission, workload)


def _wait(fleet: Fleet, batch: Batch, timeout_s: float | None, as_json: bool) -> None:
    for target_id in (progress.submission.target_id for progress in batch.progresses if progress.pending):
        if not fleet.jobs(target_id).counts().workers:
            note(f"{target_id} has no worker at the moment; waiting for one")
    try:
        with showing_progress(batch.progresses) as show:
            batch.wait(timeout_s, show)
    except WaitTimeout as late:
        note(f"pretune: {late}")
    endings = [_summary(progress.submission) | _ending(progress) for progress in batch.progresses]
    if as_json:
        print_json({"targets": endings})
    for progress, ending in () if as_json else zip(batch.progresses, endings, strict=True):
        pending = ", {pending} pending" if ending["pending"] else ""
        print(
            ("{target}: {tuned} tuned, {failed} failed" + pending).format_map(ending),
            *left_lines(progress.submission),
            sep="\n",
        )
        for failure in ending["failures"]:
            print(printable("  {problem}: {reason}: {detail}".format_map(failure).partition("\n")[0]))
    if any(progress.failures or progress.pending for progress in batch.progresses):
        raise typer.Exit(1)


def _ending(progress: Progress) -> dict[str, Any]:
    problems, failed, pending = progress.submission.problems, len(progress.failures), len(progress.pending)
    failures = [
        {"key": key, "problem": describe_problem(problems[key]) if key in problems else f"job {key}", **why._asdict()}
        for key, why in islice(progress.failures.items(), FAILURES_SHOWN)
    ]
    return {"tuned": progress.tuned, "failed": failed, "pending": pending, "failures": failures}


def _line(submission: Submission) -> str:
    counts: dict[Any, int] = submission.counts
    words = _WORDS if submission.order.budget else _WORDS | {"over_budget": "over the budget"}
    parts = (f"{counts[word]} {phrase}" for word, phrase in words.items() if counts[word] or word == "queued")
    return f"{submission.target_id}: {', '.join(parts)}"


def _summary(submission: Submission) -> dict[str, Any]:
    counts = submission.counts
    return {
        "target": submission.target_id,
        "queued": counts["queued"],
        "already_queued": counts["waiting"],
        "already_tuned": counts["tuned"],
        "already_failed": counts["failed"],
        "over_budget": counts["over_budget"],
    } | (estimate_fields(submission) if submission.order.dry_run or submission.order.budget_s is not None else {})


def _tell_mismatches(fleet: Fleet, told: set[str], warn: Callable[[str], None] = note) -> None:
    for state in overview(fleet):
        if state.mismatch and state.mismatch not in told:
            told.add(state.mismatch)
            warn(state.mismatch)


def _follow(fleet: Fleet, destinations: Destinations, order: Order, min_calls: int, as_json: bool) -> None:
    """Print a line when something is queued or the budget runs out, and outlast any outage."""
    start_logging("follower", as_json=as_json)
    warn = logging.getLogger(__name__).warning
    told: set[str] = set()
    over_budget: dict[str, bool] = {}
    reachable = True
    with suppress(KeyboardInterrupt):
        while True:
            try:
                for target_id in destinations.find(fleet)[0]:
                    submission = submit_misses(fleet, target_id, order, min_calls, FOLLOW_MOST)
                    counts = submission.counts
                    if counts["queued"] or (counts["over_budget"] and not over_budget.get(target_id)):
                        print_json({"targets": [_summary(submission)]}) if as_json else print(_line(submission))
                        sys.stdout.flush()
                    over_budget[target_id] = bool(counts["over_budget"])
                _tell_mismatches(fleet, told, warn)
                reachable = True
            except RedisError as error:
                if reachable:
                    warn("Redis is unreachable or refused the request; trying again: %s", error)
                reachable = False
            time.sleep(FOLLOW_EVERY_S)
