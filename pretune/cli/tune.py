"""`pretune tune`: the whole job on one machine."""

from contextlib import ExitStack

import typer

from pretune import settings
from pretune.backends.devices import NoGpu
from pretune.cache.library import describe_store, open_library
from pretune.cache.reading import Miss
from pretune.cli.common import JsonOption, UrlOption, note, print_json
from pretune.cli.estimates import estimate_line, job_lines, left_lines, print_dry_run
from pretune.cli.fleet_options import (
    BudgetOption,
    CompleteOption,
    DevicesOption,
    DryRunOption,
    EffortOption,
    RetryOption,
    WorkspaceOption,
    choose_devices,
    devices_or_refusal,
    interrupt_on_sigterm,
    parse_budget,
    parse_limit,
)
from pretune.cli.local_fleet import LocalFleet, for_tuning, local_fleet
from pretune.cli.own_device import own_device
from pretune.cli.progress import wait_visibly
from pretune.cli.results import print_json_lines, print_table
from pretune.cli.workload_options import takes_optional_workload
from pretune.jobs.fleet import Fleet, open_fleet
from pretune.jobs.job import Failure
from pretune.jobs.needs import needs_job
from pretune.producer.api import Producer, SubmitOptions, incomplete, make_order
from pretune.producer.batch import Batch
from pretune.producer.budget import schedule
from pretune.report.tune_results import TuneResult
from pretune.schema.errors import BadInput
from pretune.schema.problem import problem_key
from pretune.schema.record import Record
from pretune.worker.device.process import DeviceName
from pretune.workloads import Item, Workload
from pretune.workloads.ranges import to_tune


@takes_optional_workload
def tune(
    workload: Workload | None,
    device: DevicesOption = None,
    effort: EffortOption = None,
    workspace_limit: WorkspaceOption = None,
    retry_failed: RetryOption = False,
    complete: CompleteOption = False,
    url: UrlOption = None,
    as_json: JsonOption = False,
    budget: BudgetOption = None,
    dry_run: DryRunOption = False,
) -> None:
    """Tune a workload with one worker for each device. Plans go to PRETUNE_HOME, or to Redis if a URL is set."""
    if (workload is not None) == complete:
        raise BadInput("give either a WORKLOAD or --complete")
    options = SubmitOptions(effort=effort, workspace_limit=parse_limit(workspace_limit), retry_failed=retry_failed)
    options |= {"budget": parse_budget(budget), "dry_run": dry_run}
    config, workload = settings.load(url), workload and to_tune(workload)
    devices = _devices(device, workload)
    config = for_tuning(config)
    interrupt_on_sigterm()
    if dry_run:
        return _dry_run(config, devices, workload, options, as_json)
    try:
        with local_fleet(config, devices) as local:
            batch = _submit(local, config, workload, options)
            _wait(local, batch)
            by_target = _results(local.fleet, batch, workload)
    except KeyboardInterrupt:
        note("Interrupted. The finished plans are kept: run the command again to resume.")
        raise
    if not by_target:
        note("No record of these devices' targets needs completing.")
    for results in by_target:
        (print_json_lines if as_json else print_table)(results)
    if not as_json:
        print(f"The plans are in {describe_store(config)}")
    for progress in batch.progresses:
        for line in left_lines(progress.submission):
            note(line)
    if any(isinstance(result.outcome, Failure) for results in by_target for result in results):
        note(f"Some problems failed. The workers' log is {local.log_path}")
        raise typer.Exit(1)


def _devices(given: list[str] | None, workload: Workload | None) -> list[DeviceName]:
    if given or workload is None or workload.sources != ("demo",):
        return devices_or_refusal(given)
    try:
        return choose_devices(None)
    except NoGpu as missing:
        note(f"{missing}\nThere is no GPU, so the demo tunes NumPy on the cpu target.")
        return ["cpu"]


def _submit(local: LocalFleet, config: settings.Settings, workload: Workload | None, options: SubmitOptions) -> Batch:
    producer, options = Producer(local.fleet), options | {"target": local.wait_for_targets(), "priority": "urgent"}
    if workload is not None:
        return producer.submit(workload, **options)
    with open_library(config) as plans:  # a private Redis holds only what it is asked for
        return producer.complete(plans, **options)


def _wait(local: LocalFleet, batch: Batch) -> None:
    def tend(done: int) -> None:
        local.tend(done)
        for progress in batch.progresses:
            # The first search may outlast the budget, or a run could end with nothing, time after time.
            if progress.pending and progress.out_of_time and progress.tuned:
                local.stop_workers(progress.submission.target_id)

    for progress in batch.progresses:
        if progress.pending:
            note(estimate_line(progress.submission))
    wait_visibly(batch, tend)


def _dry_run(
    config: settings.Settings,
    devices: list[DeviceName],
    workload: Workload | None,
    options: SubmitOptions,
    as_json: bool,
) -> None:
    """It opens each device, to learn its target, and times nothing."""
    order, pytorch = make_order(options, "standard" if workload else "quick"), {}
    for name in devices:
        with own_device(name, None) as leased:
            pytorch[leased.facts.target.id] = leased.facts.pytorch
    with ExitStack() as stack:
        fleet = stack.enter_context(open_fleet(config)) if config.url else None
        plans = fleet.plans if fleet else stack.enter_context(open_library(config))
        for target_id, version in sorted(pytorch.items()):
            calls = workload.calls if workload else incomplete(plans, target_id, version)
            submission = schedule(plans, fleet.jobs(target_id) if fleet else None, target_id, calls, order, version)
            for line in job_lines(submission, workload) if as_json else ():
                print_json(line)
            if not as_json:
                print_dry_run(submission, workload)


def _results(fleet: Fleet, batch: Batch, workload: Workload | None) -> list[list[TuneResult]]:
    """For each target that was sent anything."""
    items = {problem_key(item.problem): item for item in workload.items} if workload else {}
    by_target = []
    for progress in batch.progresses:
        submission, results = progress.submission, []
        pytorch = fleet.jobs(submission.target_id).pytorch()
        for key, stored in fleet.plans.by_key(submission.target_id, submission.problems):
            found = (
                Failure("newer" if stored.reason == "newer" else "lost", stored.detail or "its record is gone")
                if isinstance(stored, Miss)
                else stored
            )
            item = items.get(key) or Item(submission.problems[key])
            whole = isinstance(stored, Record) and not needs_job(item.problem, stored, "quick", pytorch)
            cached = submission.outcomes[key] in ("tuned", "over_budget") and whole
            left = submission.outcomes[key] == "over_budget" and not cached
            outcome = None if left else progress.failures.get(key, found)
            results.append(TuneResult(item, submission.target_id, outcome, cached))
        by_target += [results] if results else []
    return by_target
