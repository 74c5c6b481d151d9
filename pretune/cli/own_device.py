"""A supervised device for a command's own use, outside any worker."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from redis import RedisError

from pretune.cli.common import note
from pretune.jobs.fleet import Fleet
from pretune.schema.errors import PretuneError
from pretune.schema.text import printable
from pretune.worker.device.process import DeviceFault, DeviceName, DeviceProcess, SearchError, without_traceback
from pretune.worker.device.supervisor import DeviceFailing
from pretune.worker.leased_device import LeasedDevice
from pretune.worker.vitals import DEFAULT_LEASE_S, Report, Vitals


@contextmanager
def own_device(name: DeviceName, fleet: Fleet | None, vitals: Vitals | None = None) -> Iterator[LeasedDevice]:
    """`vitals.sleep` is called while a request runs too, and may raise to abandon it."""
    done, vitals = threading.Event(), vitals or Vitals(_tell)

    def keep_lease() -> None:
        while not done.wait(DEFAULT_LEASE_S / 9):
            with suppress(RedisError):
                leased.lease.renew()

    with closing(DeviceProcess(name, lambda: vitals.sleep(0))) as device:
        try:
            leased = LeasedDevice(device, fleet, vitals, DEFAULT_LEASE_S)
            threading.Thread(target=keep_lease, daemon=True).start()
            yield leased
        except (SearchError, DeviceFault, DeviceFailing) as error:
            raise PretuneError(f"cannot use device {name}: {without_traceback(str(error))}") from error
        finally:
            done.set()


def _tell(report: Report) -> None:
    if report.state == "offline":
        raise PretuneError(report.detail)  # a person is waiting, where a worker would wait for Redis
    if report.detail:
        note(printable(f"{report.state}: {report.detail}"))
