"""`pretune tune`: the whole job on one machine."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import typer

from pretune import settings
from pretune.backends.devices import NoGpu
from pretune.cache.library import describe_store, open_library
from pretune.cache.reading import Miss, PlanReader
from pretune.cli import options
from pretune.cli.common import interrupt_on_sigterm, note, print_json
from pretune.cli.devices import choose_devices, devices_or_refusal, own_device
from pretune.cli.estimates import job_lines, left_lines, print_dry_run
from pretune.cli.local_workers import for_tuning, local_workers
from pretune.cli.options import parse_budget, parse_limit
from pretune.cli.results import print_json_lines, print_table
from pretune.cli.workload_options import takes_optional_workload
from pretune.jobs.fleet import open_fleet
from pretune.jobs.job import Failure
from pretune.jobs.needs import needs_job
from pretune.producer.api import SubmitOptions, make_order
from pretune.producer.budget import Calls, schedule
from pretune.producer.stored import incomplete, workload_of
from pretune.producer.submit import Order
from pretune.report.tune_results import TuneResult
from pretune.schema.errors import BadInput
from pretune.schema.problem import problem_key
from pretune.schema.record import Record
from pretune.schema.target import Target
from pretune.worker.device.process import DeviceName
from pretune.worker.job_list import JobList
from pretune.workloads import Item, Workload
from pretune.workloads.ranges import to_tune


@takes_optional_workload
def tune(
    workload: Workload | None,
    device: options.Devices = None,
    effort: options.SearchEffort = None,
    workspace_limit: options.Workspace = None,
    retry_failed: options.Retry = False,
    force: options.Force = False,
    from_target: options.FromTarget = None,
    complete: options.Complete = False,
    url: options.Url = None,
    as_json: options.Json = False,
    budget: options.Budget = None,
    dry_run: options.DryRun = False,
) -> None:
    """Tune a workload with one worker for each device. Plans go to PRETUNE_HOME, or to Redis if a URL is set."""
    if (workload is not None) + (from_target is not None) + complete != 1:
        raise BadInput("give one of WORKLOAD, --from-target and --complete")
    asked = SubmitOptions(effort=effort, workspace_limit=parse_limit(workspace_limit), retry_failed=retry_failed)
    asked |= {"budget": parse_budget(budget), "dry_run": dry_run, "force": force}
    config, order = settings.load(url), make_order(asked, "quick" if complete else "standard")
    if from_target is not None:
        with open_library(config) as plans:
            workload, efforts = workload_of(plans, Target.parse(from_target).id)
        order = order if effort else replace(order, efforts=efforts)
    workload = workload and to_tune(workload)
    devices = _devices(device, workload)
    config = for_tuning(config)

    def calls_of(target_id: str, pytorch: str) -> Calls:
        if workload is not None:
            return workload.calls
        with open_library(config) as plans:
            return incomplete(plans, target_id, pytorch)

    interrupt_on_sigterm()
    if dry_run:
        return _dry_run(config, devices, workload, calls_of, order, as_json)
    try:
        with local_workers(config, devices) as workers:
            lists = workers.tune(calls_of, order)
            with workers.open_plans() as plans:
                by_target = [_results(plans, jobs, workload) for jobs in lists if jobs.submission.problems]
    except KeyboardInterrupt:
        note("Interrupted. The finished plans are kept: run the command again to resume.")
        raise
    if not by_target:
        note("No record of these devices' targets needs completing.")
    for results in by_target:
        (print_json_lines if as_json else print_table)(results)
    if not as_json:
        print(f"The plans are in {describe_store(config)}")
    for jobs in lists:
        for line in left_lines(jobs.submission):
            note(line)
    if any(isinstance(result.outcome, Failure) for results in by_target for result in results):
        note(f"Some problems failed. The workers' log is {workers.log_path}")
        raise typer.Exit(1)


def _devices(given: list[str] | None, workload: Workload | None) -> list[DeviceName]:
    if given or workload is None or workload.sources != ("demo",):
        return devices_or_refusal(given)
    try:
        return choose_devices(None)
    except NoGpu as missing:
        note(f"{missing}\nThere is no GPU, so the demo tunes NumPy on the cpu target.")
        return ["cpu"]


def _dry_run(
    config: settings.Settings,
    devices: list[DeviceName],
    workload: Workload | None,
    calls_of: Callable[[str, str], Calls],
    order: Order,
    as_json: bool,
) -> None:
    """It opens each device, to learn its target, and times nothing."""
    pytorch = {}
    for name in devices:
        with own_device(name, None) as leased:
            pytorch[leased.facts.target.id] = leased.facts.pytorch
    with ExitStack() as stack:
        fleet = stack.enter_context(open_fleet(config)) if config.url else None
        plans = fleet.plans if fleet else stack.enter_context(open_library(config))
        for target_id, version in sorted(pytorch.items()):
            calls = calls_of(target_id, version)
            submission = schedule(plans, fleet.jobs(target_id) if fleet else None, target_id, calls, order, version)
            for line in job_lines(submission, workload) if as_json else ():
                print_json(line)
            if not as_json:
                print_dry_run(submission, workload)


def _results(plans: PlanReader, jobs: JobList, workload: Workload | None) -> list[TuneResult]:
    items = {problem_key(item.problem): item for item in workload.items} if workload else {}
    submission, results = jobs.submission, []
    failures = submission.failures | jobs.failures
    for key, stored in plans.by_key(submission.target_id, submission.problems):
        found = (
            Failure("newer" if stored.reason == "newer" else "lost", stored.detail or "its record is gone")
            if isinstance(stored, Miss)
            else stored
        )
        item = items.get(key) or Item(submission.problems[key])
        whole = isinstance(stored, Record) and not needs_job(item.problem, stored, "quick", jobs.pytorch())
        cached = submission.outcomes[key] in ("tuned", "over_budget") and whole
        left = submission.outcomes[key] == "over_budget" and not cached
        results.append(TuneResult(item, submission.target_id, None if left else failures.get(key, found), cached))
    return results
