"""`pretune tune`: the whole job on one machine."""

from dataclasses import replace

import typer

from pretune import settings
from pretune.backends.devices import NoGpu
from pretune.cache.library import describe_store, open_library
from pretune.cache.reading import Miss
from pretune.cli.common import JsonOption, UrlOption, note
from pretune.cli.fleet_options import (
    CompleteOption,
    DevicesOption,
    EffortOption,
    RetryOption,
    WorkspaceOption,
    choose_devices,
    devices_or_refusal,
    interrupt_on_sigterm,
    parse_limit,
)
from pretune.cli.local_fleet import LocalFleet, local_fleet
from pretune.cli.progress import wait_visibly
from pretune.cli.results import print_json_lines, print_table
from pretune.cli.workload_options import takes_optional_workload
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import Failure
from pretune.producer.api import Producer, SubmitOptions
from pretune.producer.batch import Batch
from pretune.report.tuning import TuneResult
from pretune.schema.errors import BadInput
from pretune.schema.problem import problem_key
from pretune.worker.device.process import DeviceName
from pretune.workloads import Item, Workload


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
) -> None:
    """Tune a workload with one worker for each device. Plans go to PRETUNE_HOME, or to Redis if a URL is set."""
    if (workload is not None) == complete:
        raise BadInput("give either a WORKLOAD or --complete")
    options = SubmitOptions(effort=effort, workspace_limit=parse_limit(workspace_limit), retry_failed=retry_failed)
    config = settings.load(url)
    devices = _devices(device, workload)
    interrupt_on_sigterm()
    try:
        with local_fleet(config, devices) as local:
            batch = _submit(local, config, workload, options)
            wait_visibly(batch, local.tend)
            by_target = _results(local.fleet, batch, workload)
    except KeyboardInterrupt:
        note("Interrupted. The finished plans are kept: run the command again to resume.")
        raise
    if not by_target:
        note("No record of these devices' targets lacks a baseline.")
    for results in by_target:
        (print_json_lines if as_json else print_table)(results)
    if not as_json:
        print(f"The plans are in {describe_store(config)}")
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
    with open_library(replace(config, snapshot=None)) as plans:  # a private Redis holds only what it is asked for
        return producer.complete(plans, **options)


def _results(fleet: Fleet, batch: Batch, workload: Workload | None) -> list[list[TuneResult]]:
    """For each target that was sent anything."""
    items = {problem_key(item.problem): item for item in workload.items} if workload else {}
    by_target = []
    for progress in batch.progresses:
        submission, results = progress.submission, []
        for key, stored in fleet.plans.by_key(submission.target_id, submission.problems):
            found = (
                Failure("newer" if stored.reason == "newer" else "lost", stored.detail or "its record is gone")
                if isinstance(stored, Miss)
                else stored
            )
            item = items.get(key) or Item(submission.problems[key])
            cached = submission.outcomes[key] == "tuned" and not isinstance(stored, Miss)
            results.append(TuneResult(item, submission.target_id, progress.failures.get(key, found), cached))
        by_target += [results] if results else []
    return by_target
