"""The fleet that `pretune tune` runs on this machine: its Redis, its workers, their log, and saving their plans."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from redis import RedisError

from pretune.cache.mirror import HomeMirror
from pretune.cache.signing import Keyring
from pretune.cli.common import note
from pretune.cli.private_redis import private_redis
from pretune.jobs.fleet import Fleet, open_fleet
from pretune.schema.errors import BadInput, PretuneError
from pretune.schema.text import printable
from pretune.settings import Settings
from pretune.worker.device.process import DeviceName
from pretune.worker.launcher import Launcher
from pretune.worker.logs import start_logging

LOGS_KEPT = 20
FAILING_S = 30  # how long every worker may be out of order before the command gives up


class LocalFleet:
    def __init__(self, fleet: Fleet, launcher: Launcher, mirror: HomeMirror | None, log_path: str) -> None:
        self.fleet = fleet
        self.log_path = log_path
        self._launcher = launcher
        self._mirror = mirror
        self._told: set[str] = set()
        self._working_at = self._save_at = time.monotonic()
        self._saved_done = 0

    def wait_for_targets(self) -> list[str]:
        """The targets of the workers, once each has started or failed to."""
        while not all(report.target or report.state == "failing" for report in self._launcher.reports.values()):
            self.tend()
            time.sleep(0.02)
        targets = sorted({report.target for report in self._launcher.reports.values() if report.target})
        if not targets:
            raise self._breakdown()
        return targets

    def tend(self, done: int = 0) -> None:
        """Look after the workers, pass on what holds them up, and save once more jobs are `done`."""
        self._launcher.poll()
        now, reports = time.monotonic(), self._launcher.reports
        for device, report in reports.items():
            news = f"device {device} is {report.state}: " + report.detail.partition("\n")[0]
            if report.detail and (kind := f"{device} {report.state}") not in self._told:
                self._told.add(kind)
                note(printable(news))
        if not reports or any(report.state not in ("failing", "offline", "stuck") for report in reports.values()):
            self._working_at = now
        elif now - self._working_at > FAILING_S:
            raise self._breakdown()
        if self._mirror and done > self._saved_done and now >= self._save_at:
            self._mirror.save()
            self._saved_done, self._save_at = done, now + 20 * (time.monotonic() - now)  # a large workload saves slowly

    def stop_workers(self, target_id: str) -> None:
        self._launcher.stop([device for device, report in self._launcher.reports.items() if report.target == target_id])

    def _breakdown(self) -> PretuneError:
        detail = next(iter(self._launcher.reports.values())).detail
        return PretuneError(f"no worker can go on: {detail}\nThe workers' log is {self.log_path}")


def for_tuning(settings: Settings) -> Settings:
    """A tuner that cannot sign would distrust its own plans. It never reads a snapshot's."""
    if settings.trusted_keys and not settings.signing_key:
        note("PRETUNE_SIGNING_KEY_FILE is not set, so runtimes that have trusted keys will not use the new plans.")
        settings = replace(settings, trusted_keys=None)
    return replace(settings, snapshot=None)


@contextmanager
def local_fleet(settings: Settings, devices: Sequence[DeviceName]) -> Iterator[LocalFleet]:
    """Workers on the Redis that the settings name, or else on a private one whose plans persist in the home."""
    with ExitStack() as stack:
        log = stack.enter_context(_new_log(settings.home / "logs"))
        start_logging("tune", as_json=False, stream=log)
        mirror = None
        if settings.url:
            fleet = stack.enter_context(open_fleet(settings))
        else:
            fleet = stack.enter_context(Fleet(stack.enter_context(private_redis(log))))
            fleet.plans = mirror = HomeMirror(settings.home, fleet.cache, Keyring.to_write(settings))
            stack.callback(_save_what_is_left, mirror)
        yield LocalFleet(fleet, stack.enter_context(Launcher(fleet, devices, output=log)), mirror, log.name)


def _save_what_is_left(mirror: HomeMirror) -> None:
    with suppress(RedisError):  # the error that ended the work says more
        mirror.save()
    if mirror.damage:
        note(f"pretune: {mirror.damage}")


def _new_log(folder: Path) -> TextIO:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for old in sorted(folder.glob("tune-*.log"), reverse=True)[LOGS_KEPT - 1 :]:
            old.unlink(missing_ok=True)
        return (folder / f"tune-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log").open("a", errors="replace")
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}; set PRETUNE_HOME") from error
