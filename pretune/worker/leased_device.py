"""A device with the right to time on it: waiting for its lease, and for it to be free and well."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from pretune.cache.reading import KnownTarget
from pretune.jobs.fleet import Fleet
from pretune.jobs.leases import GpuLease
from pretune.schema.target import TargetInfo
from pretune.search.contract import DeviceBusy, MemoryShort, Untunable
from pretune.worker.device.process import DeviceProcess, SearchError
from pretune.worker.device.protocol import Measure
from pretune.worker.vitals import Vitals

T = TypeVar("T")

LONGEST_PAUSE_S = 15.0

log = logging.getLogger(__name__)


class LeasedDevice:
    def __init__(self, device: DeviceProcess, fleet: Fleet | None, vitals: Vitals, lease_s: float) -> None:
        self.device = device
        self.facts = device.check()
        self.lease = GpuLease(fleet.queue if fleet else None, self.facts.uuid, lease_s)
        self.waits_for_memory = True  # that other processes hold
        self._vitals = vitals

    def waits_for(self, busy: DeviceBusy) -> bool:
        return self.waits_for_memory or not isinstance(busy, MemoryShort)

    @contextmanager
    def held(self) -> Iterator[None]:
        before = self._vitals.report
        try:
            while not self._vitals.retrying(self.lease.take):
                self._vitals.set("waiting", "another pretune worker is timing on this GPU")
                self._vitals.sleep(0.1)
            self._vitals.set(before.state, before.detail)
            yield
        finally:
            self.lease.release()

    def when_free(self, action: Callable[[], T]) -> T:
        """Do it under the lease, and again later for as long as the GPU is busy or throttling."""
        pause_s = 0.5
        while True:
            try:
                with self.held():
                    return action()
            except DeviceBusy as busy:
                if not self.waits_for(busy):
                    raise
                self._vitals.set("waiting", str(busy))
                self._vitals.sleep(pause_s)
                pause_s = min(2 * pause_s, LONGEST_PAUSE_S)

    def target_info(self, targets: Iterable[KnownTarget]) -> TargetInfo:
        """What is known of this target; measured here if this is its first worker."""
        for known in targets:
            if known.info.target == self.facts.target and known.info.ceilings is not None:
                return known.info
        try:
            return self.when_free(lambda: self.device.call(Measure(), TargetInfo))
        except (SearchError, Untunable, MemoryShort) as error:
            log.warning("going on without the target's roofline, which could not be measured: %s", error)
            return TargetInfo(self.facts.target)
