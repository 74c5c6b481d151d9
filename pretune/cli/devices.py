"""The devices that --device names, and a supervised one for a command's own use."""

import re
import reprlib
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from redis import RedisError

from pretune.backends.devices import NoGpu, list_gpus
from pretune.cli.common import note
from pretune.jobs.fleet import Fleet
from pretune.schema.errors import BadInput, PretuneError
from pretune.schema.text import printable
from pretune.worker.device.process import DeviceFault, DeviceName, DeviceProcess, SearchError, without_traceback
from pretune.worker.device.supervisor import DeviceFailing
from pretune.worker.leased_device import LeasedDevice
from pretune.worker.vitals import DEFAULT_LEASE_S, Report, Vitals


def choose_devices(given: list[str] | None) -> list[DeviceName]:
    """Raises NoGpu if a GPU is wanted and there is none."""
    words = [word for text in given or ["all"] for word in text.lower().replace(",", " ").split() or [""]]
    words = list(dict.fromkeys(word.removeprefix("cuda:") for word in words))
    for word in words:
        if not re.fullmatch(r"all|cpu|[0-9]{1,4}", word):
            raise BadInput(f"--device: expected a GPU's index, all or cpu; got {reprlib.repr(word)}")
    devices: list[DeviceName] = ["cpu"] if "cpu" in words else []
    if words != ["cpu"]:
        present = [gpu.index for gpu in list_gpus()]
        named = [int(word) for word in words if word.isdigit()]
        if absent := [index for index in named if index not in present]:
            raise BadInput(f"--device: there is no GPU {absent[0]}; this machine has {', '.join(map(str, present))}")
        devices += present if "all" in words else dict.fromkeys(named)
    return devices


def devices_or_refusal(given: list[str] | None) -> list[DeviceName]:
    try:
        return choose_devices(given)
    except NoGpu as missing:
        raise NoGpu(f"{missing}\nTo work with NumPy on the cpu target, which tunes no GPU, add --device cpu") from None


def one_device(given: str) -> DeviceName:
    devices = devices_or_refusal([given])
    if len(devices) > 1:
        raise BadInput("--device: name one GPU's index, or cpu")
    return devices[0]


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
