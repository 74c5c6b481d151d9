"""`pretune metrics`: the fleet's figures for Prometheus, and each pool's demand for KEDA."""

import logging
import time
from contextlib import suppress
from typing import Annotated

import typer
from redis import RedisError

from pretune import settings
from pretune.cli import options
from pretune.cli.common import interrupt_on_sigterm
from pretune.jobs.fleet import open_fleet
from pretune.monitoring.http import parse_address, serving
from pretune.monitoring.pages import answer
from pretune.schema.errors import PretuneError
from pretune.worker.logs import start_logging

log = logging.getLogger(__name__)


def metrics(
    listen: Annotated[str, typer.Option(metavar="[HOST:]PORT", help="Where to serve.")] = "127.0.0.1:9464",
    url: options.Url = None,
    as_json: options.JsonLogs = False,
) -> None:
    """Serve /metrics, /pools/NAME and /live over HTTP until stopped. One is enough for a fleet."""
    address = parse_address(listen)
    start_logging("metrics", as_json=as_json)
    interrupt_on_sigterm()
    with (
        suppress(KeyboardInterrupt),
        open_fleet(settings.load(url), ping=False) as fleet,
        serving(address, lambda path: answer(fleet, path)),
    ):
        log.info("listening on %s:%d", *address)
        while True:
            with suppress(RedisError, PretuneError):  # no worker does it for a pool that has scaled to zero
                fleet.migrate()
            time.sleep(10)
