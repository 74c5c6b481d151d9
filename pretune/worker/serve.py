"""One device's worker process. Arguments: the descriptor that it reports on, and its options as JSON."""

import logging
import os
import signal
import sys
import threading
import time
from contextlib import nullcontext, suppress

import msgspec
from redis import RedisError

from pretune import settings
from pretune.cache import targets
from pretune.jobs.fleet import Fleet, open_fleet
from pretune.jobs.pools import join_pool
from pretune.producer.inbox import take_in
from pretune.schema.errors import PretuneError
from pretune.schema.target import TargetInfo
from pretune.worker.device.process import DeviceProcess, without_traceback
from pretune.worker.leased_device import LONGEST_PAUSE_S, LeasedDevice
from pretune.worker.logs import start_logging
from pretune.worker.runner import Runner
from pretune.worker.vitals import Report, Vitals, WorkerOptions

STOP_S = 8
INBOX_EVERY_S = 0.5

log = logging.getLogger("pretune.worker")


class Worker:
    def __init__(self, options: WorkerOptions, report_descriptor: int) -> None:
        self._options = options
        self._descriptor = report_descriptor
        self._vitals = Vitals(self._changed)
        self._fleet = open_fleet(settings.load(), ping=False)
        self._device = DeviceProcess(options.device, self._vitals.tick)
        self._leased: LeasedDevice | None = None
        self._outage = ""  # why the last heartbeat failed
        self._stopping = False

    def serve(self) -> None:
        signal.signal(signal.SIGTERM, self._stop)
        threading.Thread(target=self._keep_reporting, daemon=True).start()
        self._device.start()
        from pretune.worker.consumer import consume  # Celery loads while the device process does

        leased, info = self._set_up()
        options, target_id, pytorch = self._options, info.target.id, leased.facts.pytorch
        jobs = self._fleet.jobs(target_id)
        self._vitals.retrying(lambda: jobs.leave(options.name, alive=False))
        self._vitals.retrying(lambda: jobs.beat(options.name, options.lease_s, ready=True, pytorch=pytorch))
        self._vitals.retrying(lambda: self._announce(info, first=True))
        runner = Runner(
            jobs, lambda: nullcontext(self._fleet.plans), leased, self._vitals, options.name, options.lease_s
        )
        runner.wake = lambda: self._fleet.wake(target_id)
        baseline = f"PyTorch {pytorch}" if pytorch else "the library's first heuristic, without PyTorch"
        log.info("serving %s; the baseline is %s", target_id, baseline, extra={"fields": {"pytorch": pytorch or None}})
        self._vitals.set("ready", target=target_id)
        self._fleet.wake(target_id)
        threading.Thread(target=self._keep_beating, args=(leased, info, runner), daemon=True).start()
        threading.Thread(target=self._keep_taking_in, daemon=True).start()
        consume(self._fleet.app, target_id, options.name, runner.run_next)

    def _set_up(self) -> tuple[LeasedDevice, TargetInfo]:
        while True:
            try:
                self._leased = LeasedDevice(self._device, self._fleet, self._vitals, self._options.lease_s)
                return self._leased, self._leased.target_info(self._vitals.retrying(self._fleet.plans.targets))
            except PretuneError as error:
                self._device.close()
                self._vitals.set("failing", str(error))
                self._vitals.sleep(LONGEST_PAUSE_S)

    def _announce(self, info: TargetInfo, *, first: bool = False) -> None:
        """Repeated with every heartbeat, which mends a Redis that has lost its data."""
        targets.register(self._fleet.cache, info)
        if self._options.pool:
            join_pool(self._fleet.queue, self._options.pool, info.target.id, replace=first)

    def _keep_beating(self, leased: LeasedDevice, info: TargetInfo, runner: Runner) -> None:
        options, jobs = self._options, self._fleet.jobs(info.target.id)
        while not self._stopping:
            try:
                if self._vitals.silent_s < options.stuck_after_s:  # a stuck worker lets its leases run out
                    queued = jobs.beat(
                        options.name, options.lease_s, ready=self._vitals.report.ready, pytorch=leased.facts.pytorch
                    )
                    leased.lease.renew()
                    self._wake_if_idle(runner, info.target.id, queued)
                    self._announce(info)
                self._outage = ""
            except RedisError as error:
                if not self._outage:
                    log.warning("heartbeat failed: %s", error)
                self._outage = f"Redis: {error}"
                if runner.idle_since is not None:
                    self._vitals.tick()
            time.sleep(options.beat_s)

    def _wake_if_idle(self, runner: Runner, target_id: str, queued: int) -> None:
        """A message can be lost, so an idle worker sends one for waiting jobs. If that brings none, it is stuck."""
        if runner.idle_since is not None and (not queued or not self._fleet.wake(target_id)):
            self._vitals.tick()

    def _keep_taking_in(self) -> None:
        trouble = ""
        while True:
            try:
                while take_in(self._fleet):
                    pass
                trouble = ""
            except Exception as error:
                if str(error) != trouble:
                    log.warning("cannot empty the inbox: %s", trouble := str(error))
            time.sleep(INBOX_EVERY_S)

    def _keep_reporting(self) -> None:
        while True:
            self._send(self._vitals.report)
            time.sleep(min(self._options.beat_s, 1))

    def _changed(self, report: Report) -> None:
        if report.detail:
            log.warning("%s: %s", report.state, report.detail)
        else:
            log.info(report.state)
        self._send(report)

    def _send(self, report: Report) -> None:
        if self._vitals.silent_s > self._options.stuck_after_s:
            report = Report("stuck", f"no progress for {self._vitals.silent_s:.0f} s", report.target)
        elif self._outage and report.ready:
            report = Report("offline", self._outage, report.target)
        # Two threads write here, and only a short write to a pipe is never split.
        report = Report(report.state, without_traceback(report.detail)[:600], report.target)
        with suppress(BrokenPipeError):
            os.write(self._descriptor, msgspec.json.encode(report) + b"\n")

    def _stop(self, *_: object) -> None:
        """Give the job back and end here, since whatever this interrupted would catch an exception."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.alarm(STOP_S)
        self._stopping = True
        try:
            if self._leased is not None:
                # New connections: the interrupted code may be in the middle of using the old ones.
                with suppress(RedisError), Fleet(self._fleet.url, self._fleet.broker_url) as fleet:
                    fleet.jobs(self._leased.facts.target.id).leave(self._options.name, alive=True)
                    fleet.wake(self._leased.facts.target.id)
            self._device.close()
            if self._leased is not None:
                self._leased.lease.release()
            log.info("stopped")
        finally:
            os._exit(0)


if __name__ == "__main__":
    options = msgspec.json.decode(sys.argv[2], type=WorkerOptions)
    start_logging(options.name, as_json=options.json_logs)
    try:
        Worker(options, int(sys.argv[1])).serve()
    except Exception:
        log.exception("the worker broke down")
    os._exit(1)
