"""`pretune tune`: the whole job on one machine."""

import typer

from pretune import settings
from pretune.backends.devices import NoGpu
from pretune.cache.library import describe_store
from pretune.cache.reading import Miss
from pretune.cli.common import JsonOption, UrlOption, note
from pretune.cli.fleet_options import (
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
from pretune.cli.progress import follow_visibly
from pretune.cli.results import print_json_lines, print_table
from pretune.cli.workload_options import takes_workload
from pretune.jobs.job import Failure
from pretune.producer.follow import Progress
from pretune.producer.submit import Order, submit
from pretune.report.tuning import TuneResult
from pretune.schema.problem import problem_key
from pretune.worker.device.process import DeviceName
from pretune.workloads import Workload


@takes_workload
def tune(
    workload: Workload,
    device: DevicesOption = None,
    effort: EffortOption = "standard",
    workspace_limit: WorkspaceOption = None,
    retry_failed: RetryOption = False,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Tune a workload with one worker for each device. Plans go to PRETUNE_HOME, or to Redis if a URL is set."""
    order = Order(effort, parse_limit(workspace_limit), "urgent", retry_failed)
    config = settings.load(url)
    devices = _devices(device, workload)
    interrupt_on_sigterm()
    try:
        with local_fleet(config, devices) as local:
            by_target = tune_workload(local, workload, order)
    except KeyboardInterrupt:
        note("Interrupted. The finished plans are kept: run the command again to resume.")
        raise
    for results in by_target:
        (print_json_lines if as_json else print_table)(results)
    if not as_json:
        print(f"The plans are in {describe_store(config)}")
    if any(isinstance(result.outcome, Failure) for results in by_target for result in results):
        note(f"Some problems failed. The workers' log is {local.log_path}")
        raise typer.Exit(1)


def _devices(given: list[str] | None, workload: Workload) -> list[DeviceName]:
    if given or workload.sources != ("demo",):
        return devices_or_refusal(given)
    try:
        return choose_devices(None)
    except NoGpu as missing:
        note(f"{missing}\nThere is no GPU, so the demo tunes NumPy on the cpu target.")
        return ["cpu"]


def tune_workload(local: LocalFleet, workload: Workload, order: Order) -> list[list[TuneResult]]:
    """The results for each of the local workers' targets."""
    fleet = local.fleet
    submissions = [submit(fleet, target_id, workload.problems, order) for target_id in local.wait_for_targets()]
    progresses = [Progress(fleet, submission) for submission in submissions]
    follow_visibly(progresses, local.tend)
    items = {problem_key(item.problem): item for item in workload.items}
    by_target = []
    for progress in progresses:
        target_id, results = progress.submission.target_id, []
        for key, stored in fleet.plans.by_key(target_id, items):
            found = (
                Failure("newer" if stored.reason == "newer" else "lost", stored.detail or "its record is gone")
                if isinstance(stored, Miss)
                else stored
            )
            cached = progress.submission.outcomes[key] == "tuned" and not isinstance(stored, Miss)
            results.append(TuneResult(items[key], target_id, progress.failures.get(key, found), cached))
        by_target.append(results)
    return by_target
