"""`pretune worker`: serve the fleet."""

import logging
from contextlib import nullcontext, suppress
from typing import Annotated

import msgspec
import typer

from pretune import settings
from pretune.cli.common import UrlOption
from pretune.cli.fleet_options import DevicesOption, PoolOption, devices_or_refusal, interrupt_on_sigterm
from pretune.jobs.fleet import open_fleet
from pretune.jobs.pools import check_pool_name
from pretune.monitoring.http import Page, parse_address, serving
from pretune.worker.launcher import Launcher
from pretune.worker.logs import start_logging
from pretune.worker.vitals import DEFAULT_LEASE_S

log = logging.getLogger(__name__)


def worker(
    device: DevicesOption = None,
    pool: PoolOption = None,
    listen: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Serve the probes /live and /ready here.")
    ] = None,
    lease: Annotated[
        int, typer.Option(min=2, max=3600, metavar="SECONDS", help="How long a silent worker keeps its job.")
    ] = int(DEFAULT_LEASE_S),
    url: UrlOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Log one JSON object a line.")] = False,
) -> None:
    """Run one worker for each device until SIGTERM or Ctrl-C, which put its job back in the queue."""
    if pool is not None:
        check_pool_name(pool)
    address = None if listen is None else parse_address(listen)
    devices = devices_or_refusal(device)
    start_logging("launcher", as_json=as_json)
    interrupt_on_sigterm()
    with suppress(KeyboardInterrupt), open_fleet(settings.load(url)) as fleet:
        launcher = Launcher(fleet, devices, lease_s=lease, pool=pool, json_logs=as_json)
        with serving(address, lambda path: probe(launcher, path)) if address else nullcontext(), launcher:
            log.info("started workers for devices %s", ", ".join(map(str, devices)))
            while True:
                launcher.poll(0.2)


def probe(launcher: Launcher, path: str) -> Page:
    reports = {str(device): report for device, report in launcher.reports.items()}
    passed = {
        "/live": all(report.state != "stuck" for report in reports.values()),
        "/ready": all(report.ready for report in reports.values()),
    }
    if path not in passed:
        return Page(404, "the probes are /live and /ready\n")
    return Page(200 if passed[path] else 503, msgspec.json.encode(reports).decode() + "\n", "application/json")
