"""This machine's workers, one for each device: started, watched, replaced when they die or stick, and stopped."""

import logging
import os
import secrets
import select
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import msgspec

from pretune import settings
from pretune.jobs.fleet import Fleet
from pretune.worker import children
from pretune.worker.device.process import DeviceName
from pretune.worker.vitals import Report, WorkerOptions

STOP_S = 9
RESTART_PAUSE_S = 1

log = logging.getLogger(__name__)


class WorkerProcess:
    """One device's worker, through all its restarts."""

    def __init__(self, options: WorkerOptions, fleet: Fleet) -> None:
        self.options = options
        self.report = Report("starting")
        self.process: subprocess.Popen[bytes] | None = None
        self._env = {"PRETUNE_URL": fleet.url, "PRETUNE_BROKER_URL": fleet.broker_url} | fleet.plans.keyring.environment
        self._env["PRETUNE_BASELINE"] = settings.load().checked_baseline()
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._unread = b""
        self._well_at = self._start_at = self._polled_at = time.monotonic()

    def fileno(self) -> int:
        return self._reader

    def poll(self) -> None:
        now = time.monotonic()
        if now - self._polled_at > self.options.stuck_after_s:  # it was this process that stood still
            self._well_at = now
        self._polled_at = now
        self._read_reports(now)
        if self.process is None:
            if now >= self._start_at:
                self._start(now)
        elif self.process.poll() is not None:
            detail = f"the worker {children.describe_exit(self.process.returncode)}"
            log.error("device %s: %s; starting another", self.options.device, detail)
            self.process, self._start_at = None, now + RESTART_PAUSE_S
            self.report = Report("failing", detail)
        elif now - self._well_at > 2 * self.options.stuck_after_s:
            log.error("device %s: the worker is stuck; killing it", self.options.device)
            children.kill(self.process)
        elif now - self._well_at > self.options.stuck_after_s and self.report.state != "stuck":
            self.report = Report("stuck", "the worker does not answer", self.report.target)

    def _start(self, now: float) -> None:
        self._well_at, self._unread = now, b""
        self.process = children.spawn_python(
            "pretune.worker.serve",
            str(self._writer),
            msgspec.json.encode(self.options).decode(),
            env=self._env,
            when_orphaned=signal.SIGTERM,
            pass_fds=[self._writer],
        )

    def _read_reports(self, now: float) -> None:
        with suppress(BlockingIOError):
            *lines, self._unread = (self._unread + os.read(self._reader, 1 << 16)).split(b"\n")
            if lines:
                with suppress(msgspec.DecodeError):  # cut short by a kill
                    self.report = msgspec.json.decode(lines[-1], type=Report)
                if self.report.state != "stuck":
                    self._well_at = now

    def close(self, deadline: float) -> None:
        if self.process is not None:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(max(deadline - time.monotonic(), 0))
            children.kill(self.process)
        os.close(self._reader)
        os.close(self._writer)


class Launcher:
    """Use it in a `with` block, and call `poll` from the main thread at least once a second."""

    def __init__(
        self, fleet: Fleet, devices: Sequence[DeviceName], *, lease_s: float, pool: str | None, json_logs: bool
    ) -> None:
        stem = f"{socket.gethostname()}-{secrets.token_hex(3)}"
        self.slots = [
            WorkerProcess(WorkerOptions(f"{stem}-{device}", device, lease_s, pool, json_logs), fleet)
            for device in devices
        ]

    def __enter__(self) -> Self:
        self.poll()
        return self

    def __exit__(self, *exception: object) -> None:
        """Their jobs go back to the queue."""
        for slot in self.slots:
            if slot.process is not None:
                slot.process.terminate()
        deadline = time.monotonic() + STOP_S
        for slot in self.slots:
            slot.close(deadline)

    def poll(self, wait_s: float = 0) -> None:
        """A worker's report cuts the wait short, so that the probes do not lag behind it."""
        select.select(self.slots, (), (), wait_s)
        for slot in self.slots:
            slot.poll()

    @property
    def reports(self) -> dict[DeviceName, Report]:
        return {slot.options.device: slot.report for slot in self.slots}
