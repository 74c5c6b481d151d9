"""How a worker is doing, as it tells the process that launched it."""

import time
from collections.abc import Callable
from typing import Literal, TypeVar

import msgspec
from redis import RedisError

from pretune.worker.device.process import DeviceName

T = TypeVar("T")

DEFAULT_LEASE_S = 45.0
FAILING_S = 30  # how long every worker may be out of order before a command that has an end gives up

# waiting: someone else has the GPU. offline: Redis is unreachable or refuses. failing: the device is.
State = Literal["starting", "ready", "waiting", "offline", "failing", "stuck"]


class WorkerOptions(msgspec.Struct, frozen=True):
    name: str  # kept by the worker's replacement, which so takes over its job at once
    device: DeviceName
    lease_s: float
    pool: str | None
    json_logs: bool

    @property
    def beat_s(self) -> float:
        return self.lease_s / 9

    @property
    def stuck_after_s(self) -> float:
        """The longest that a worker may show no progress. One call to a silent Redis can take 10 s."""
        return max(self.lease_s, 15)


class Report(msgspec.Struct, frozen=True):
    state: State
    detail: str = ""
    target: str | None = None  # known once the worker serves it

    @property
    def ready(self) -> bool:
        return self.target is not None and self.state in ("ready", "waiting")


class Vitals:
    def __init__(self, on_change: Callable[[Report], None] = lambda report: None) -> None:
        self.report = Report("starting")
        self._on_change = on_change
        self._ticked = time.monotonic()

    def tick(self) -> None:
        """The worker is getting on, or has a good reason not to."""
        self._ticked = time.monotonic()

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._ticked

    def set(self, state: State, detail: str = "", target: str | None = None) -> None:
        report = Report(state, detail, target or self.report.target)
        if report != self.report:
            self.report = report
            self._on_change(report)

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left_s := end - time.monotonic()) > 0:
            self.tick()
            time.sleep(min(left_s, 1))

    def retrying(self, action: Callable[[], T]) -> T:
        """Do it as soon as Redis allows, however long that takes. The action must be safe to repeat."""
        before, pause_s = self.report, 0.1
        while True:
            self.tick()
            try:
                result = action()
            except RedisError as error:
                self.set("offline", f"Redis: {error}")
                self.sleep(pause_s)
                pause_s = min(2 * pause_s, 2)
            else:
                self.set(before.state, before.detail)
                return result
