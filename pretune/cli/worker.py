"""`pretune worker`: serve the fleet."""

import logging
import time
from contextlib import nullcontext, suppress
from typing import Annotated

import msgspec
import typer
from redis import RedisError

from pretune import settings
from pretune.cli import options
from pretune.cli.common import interrupt_on_sigterm
from pretune.cli.devices import devices_or_refusal
from pretune.jobs.fleet import Fleet, open_fleet
from pretune.jobs.pools import check_pool_name
from pretune.monitoring.http import Page, parse_address, serving
from pretune.schema.errors import PretuneError
from pretune.worker.launcher import Launcher
from pretune.worker.logs import start_logging
from pretune.worker.vitals import DEFAULT_LEASE_S, FAILING_S

log = logging.getLogger(__name__)


def worker(
    device: options.Devices = None,
    pool: options.ServedPool = None,
    listen: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Serve the probes /live and /ready here.")
    ] = None,
    lease: Annotated[
        int, typer.Option(min=2, max=3600, metavar="SECONDS", help="How long a silent worker keeps its job.")
    ] = int(DEFAULT_LEASE_S),
    until_empty: Annotated[
        bool, typer.Option("--until-empty", help="Exit once its targets have no job waiting or running.")
    ] = False,
    url: options.Url = None,
    as_json: options.JsonLogs = False,
) -> None:
    """Run one worker for each device until SIGTERM or Ctrl-C, which put its job back in the queue."""
    if pool is not None:
        check_pool_name(pool)
    address = None if listen is None else parse_address(listen)
    devices = devices_or_refusal(device)
    start_logging("launcher", as_json=as_json)
    interrupt_on_sigterm()
    with nullcontext() if until_empty else suppress(KeyboardInterrupt), open_fleet(settings.load(url)) as fleet:
        launcher = Launcher(fleet, devices, lease_s=lease, pool=pool, json_logs=as_json)
        with serving(address, lambda path: probe(launcher, path)) if address else nullcontext(), launcher:
            log.info("started workers for devices %s", ", ".join(map(str, devices)))
            working_at = time.monotonic()
            while not (until_empty and _is_done(launcher, fleet)):
                launcher.poll(0.2)
                if not until_empty or any(report.state != "failing" for report in launcher.reports.values()):
                    working_at = time.monotonic()
                elif time.monotonic() - working_at > FAILING_S:
                    raise PretuneError(f"no worker can go on: {next(iter(launcher.reports.values())).detail}")
            log.info("no job is left")


def _is_done(launcher: Launcher, fleet: Fleet) -> bool:
    reports = launcher.reports.values()
    targets = {report.target for report in reports if report.target}
    with suppress(RedisError):
        if (
            targets
            and all(report.target or report.state == "failing" for report in reports)
            and not fleet.inbox.state().waiting
        ):
            return not any(each.queued or each.running for each in (fleet.jobs(name).counts() for name in targets))
    return False


def probe(launcher: Launcher, path: str) -> Page:
    reports = {str(device): report for device, report in launcher.reports.items()}
    passed = {
        "/live": all(report.state != "stuck" for report in reports.values()),
        "/ready": all(report.ready for report in reports.values()),
    }
    if path not in passed:
        return Page(404, "the probes are /live and /ready\n")
    return Page(200 if passed[path] else 503, msgspec.json.encode(reports).decode() + "\n", "application/json")
