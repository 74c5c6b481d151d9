"""A search that outlasts its device process, and the question of who is to blame when it does not."""

import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

from pretune.schema.errors import PretuneError
from pretune.schema.problem import SMALL_PROBLEM
from pretune.schema.record import Tuned
from pretune.search.contract import DeviceBusy, SearchOptions, Untunable
from pretune.worker.device.process import DeviceFault, DeviceProcess
from pretune.worker.device.protocol import Request, Tune

T = TypeVar("T")

MAX_BARRED = 16

log = logging.getLogger(__name__)


class DeviceFailing(PretuneError):
    """The device cannot do what every healthy one can."""


def supervise(
    device: DeviceProcess,
    request: Callable[[dict[str, str]], Request],
    kind: type[T],
    barred: Mapping[str, str],
    on_bar: Callable[[dict[str, str]], None] = lambda barred: None,
) -> T:
    """Run `request(barred)`. A candidate that takes the process down is barred, and a fresh process starts over.

    DeviceFault comes through when no candidate is to blame, or too many have been.
    """
    given, barred = barred, dict(barred)
    while True:
        if not device.alive:
            examine(device, thorough=False)
        try:
            return device.call(request(barred), kind)
        except Untunable:
            # A sick device crashes under every candidate.
            if barred != given and request(barred) != _test_search(barred):
                examine(device, thorough=True)
            raise
        except DeviceFault as fault:
            if fault.candidate is None or fault.candidate in barred or len(barred) >= MAX_BARRED:
                raise
            log.warning("barred candidate %s, which %s: %s", fault.candidate, fault.reason, fault)
            barred[fault.candidate] = fault.reason
            on_bar(barred)


def examine(device: DeviceProcess, *, thorough: bool) -> None:
    """Raise DeviceFailing unless the device runs a trivial kernel and, if `thorough`, tunes a small problem."""
    try:
        device.check()
        if thorough:
            supervise(device, _test_search, Tuned, {})
    except (DeviceBusy, DeviceFailing):
        raise
    except PretuneError as error:
        device.close()
        raise DeviceFailing(str(error)) from None


def _test_search(barred: dict[str, str]) -> Tune:
    return Tune(SMALL_PROBLEM, SearchOptions("quick", barred=barred))
