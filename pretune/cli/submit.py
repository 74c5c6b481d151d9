"""`pretune submit`: queue problems for the fleet."""

import logging
import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any

import typer
from redis import RedisError

from pretune import settings
from pretune.cli.common import JsonOption, TargetsOption, UrlOption, note, print_json, printable
from pretune.cli.fleet_options import (
    EffortOption,
    RetryOption,
    WorkspaceOption,
    interrupt_on_sigterm,
    parse_limit,
)
from pretune.cli.progress import follow_visibly
from pretune.cli.workload_options import takes_optional_workload
from pretune.jobs.fleet import Fleet, open_fleet
from pretune.jobs.job import Failure, Priority
from pretune.jobs.pools import check_pool_name
from pretune.monitoring.overview import overview
from pretune.producer import submit as producer
from pretune.producer.destinations import Destinations
from pretune.producer.follow import Progress
from pretune.producer.misses import submit_misses, with_budget
from pretune.producer.submit import Order, Submission
from pretune.schema.errors import BadInput
from pretune.schema.problem import describe_problem
from pretune.schema.target import Target, TargetInfo
from pretune.worker.logs import start_logging
from pretune.workloads import Workload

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
    target: TargetsOption = None,
    pool: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A worker pool's target. Repeatable.")] = None,
    effort: EffortOption = "standard",
    workspace_limit: WorkspaceOption = None,
    priority: Annotated[
        Priority | None, typer.Option(case_sensitive=False, help="By default normal, or bulk with --from-target.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return when every job has ended.")] = False,
    wait_for_target: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Wait this long for a target to be registered.")
    ] = 0,
    retry_failed: RetryOption = False,
    from_target: Annotated[
        str | None, typer.Option(metavar="ID", help="Submit every problem that this target has a record for.")
    ] = None,
    misses: Annotated[bool, typer.Option("--misses", help="Submit what runtimes missed, most called first.")] = False,
    follow: Annotated[bool, typer.Option("--follow", help="Go on submitting misses until stopped.")] = False,
    min_calls: Annotated[int, typer.Option(min=1, metavar="N", help="Leave misses with fewer calls.")] = 1,
    gpu_hours: Annotated[
        float | None, typer.Option(min=0, metavar="H", help="Daily GPU time for a target's misses; 4 with --follow.")
    ] = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Queue what is neither tuned nor queued, by default for every target that has had a worker in the last 7 days."""
    sources = sum((workload is not None, misses, from_target is not None))
    if sources > 1 or not (sources or retry_failed):
        raise BadInput("give one of WORKLOAD, --misses and --from-target, or --retry-failed alone")
    if not misses and (follow or min_calls > 1 or gpu_hours is not None):
        raise BadInput("--follow, --min-calls and --gpu-hours go with --misses")
    if follow and (wait or retry_failed):
        raise BadInput("--follow never ends, so it does not go with --wait or --retry-failed")
    if gpu_hours is not None and not math.isfinite(gpu_hours):
        raise BadInput(f"--gpu-hours: expected a number of hours, got {gpu_hours}")
    old = None if from_target is None else Target.parse(from_target)
    order = Order(effort, parse_limit(workspace_limit), priority or ("bulk" if old else "normal"), retry_failed)
    if follow or gpu_hours is not None:
        order = with_budget(order, FOLLOW_GPU_HOURS if gpu_hours is None else gpu_hours)
    destinations = Destinations(
        [Target.parse(each).id for each in target or ()], [*map(check_pool_name, pool or ())], old
    )

    interrupt_on_sigterm()  # a container's first process ignores a signal that it has no handler for
    with open_fleet(settings.load(url)) as fleet:
        if follow:
            return _follow(fleet, destinations, order, min_calls, as_json)
        if old and not fleet.plans.count(old.id):
            raise BadInput(f"--from-target: {old.id} has no records; `pretune status` lists the targets")
        if misses:
            _tell_mismatches(fleet, set())
        submissions = []
        for target_id in _settle(fleet, destinations, wait_for_target):
            if misses:
                submissions.append(submit_misses(fleet, target_id, order, min_calls))
            elif old:
                problems = (record.problem for record in fleet.plans.records(old.id))
                submissions.append(producer.submit(fleet, target_id, problems, order))
            elif workload is not None:
                submissions.append(producer.submit(fleet, target_id, workload.problems, order))
            else:
                submissions.append(producer.retry_failed(fleet, target_id, order.priority))
        _conclude(fleet, submissions, wait, as_json)


def _settle(fleet: Fleet, destinations: Destinations, timeout_s: float) -> list[str]:
    """The targets to submit to, with a word on any that is passed over or has never had a worker."""
    target_ids = destinations.wait_for(fleet, timeout_s)
    for target_id in target_ids:
        fleet.plans.add_target(TargetInfo(Target.parse(target_id)))
    live = fleet.live_targets()
    for known in (known for known in fleet.plans.targets() if known.id not in live):
        if known.id in target_ids:
            note(f"{known.id} has had no worker in the last 7 days; its jobs will wait for one")
        elif destinations == Destinations([], []):
            note(f"{known.id} is left out: it has had no worker in the last 7 days. Name it with --target")
    return target_ids


def _conclude(fleet: Fleet, submissions: Sequence[Submission], wait: bool, as_json: bool) -> None:
    if not as_json:
        for submission in submissions:
            print(_line(submission), flush=True)
    summaries = [_summary(submission) for submission in submissions]
    progresses = [Progress(fleet, submission) for submission in submissions] if wait else []
    for target_id in (progress.submission.target_id for progress in progresses if progress.pending):
        if not fleet.jobs(target_id).counts().workers:
            note(f"{target_id} has no worker at the moment; waiting for one")
    if wait:
        follow_visibly(progresses)
    for summary, progress in zip(summaries, progresses, strict=False):
        shown = dict(islice(progress.failures.items(), FAILURES_SHOWN))
        failures = _describe(fleet, progress.submission.target_id, shown)
        summary |= {"tuned": progress.total - len(progress.failures), "failed": len(progress.failures)}
        summary["failures"] = failures
        if not as_json:
            print(f"{summary['target']}: {summary['tuned']} tuned, {summary['failed']} failed")
            for failure, found in zip(failures, shown.values(), strict=True):
                print(printable(f"  {failure['problem']}: {found.summary}"))
    if as_json:
        print_json({"targets": summaries})
    if any(progress.failures for progress in progresses):
        raise typer.Exit(1)


def _describe(fleet: Fleet, target_id: str, failures: dict[str, Failure]) -> list[dict[str, str]]:
    specs = fleet.jobs(target_id).specs(list(failures))
    return [
        {"key": key, "problem": describe_problem(spec.problem) if spec else f"job {key}", **failure._asdict()}
        for (key, failure), spec in zip(failures.items(), specs, strict=True)
    ]


def _line(submission: Submission) -> str:
    counts: dict[Any, int] = submission.counts
    parts = (f"{counts[word]} {phrase}" for word, phrase in _WORDS.items() if counts[word] or word == "queued")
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
    }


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
