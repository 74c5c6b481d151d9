"""The overrides of one process, with the thread that keeps their counts and their timetable."""

import atexit
import ctypes
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import util
from typing import Any

from pretune.torch.adapters import ADAPTERS
from pretune.torch.call_counts import CallCounts
from pretune.torch.internals import hidden_from_dynamo
from pretune.torch.override import MOST_ROUTES, Override
from pretune.torch.payoff import Pulse
from pretune.torch.router import Router
from pretune.torch.routes import Route
from pretune.torch.threads import has_one_caller

TICK_S = 1.0
RETRY_TICKS = 10
FIRST_REST_S, _LONGEST_REST_S = 30.0, 600.0

_errands: deque[Callable[[], None]] = deque()


@hidden_from_dynamo
def _run_errands(_: int) -> int:
    while _errands:
        _errands.popleft()()
    return 0


_RUN_ERRANDS = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_run_errands)


def _on_main_thread(errand: Callable[[], None]) -> None:
    """PyTorch's dispatch table must not change while another thread reads it. Between two of the main thread's
    bytecodes, neither it nor a backward pass of its own is in an operator."""
    _errands.append(errand)
    ctypes.pythonapi.Py_AddPendingCall(_RUN_ERRANDS, None)


class Installation:
    def __init__(self, router: Router, counts: CallCounts, device: str, hand_back: bool, list_plans: bool) -> None:
        self.router, self.counts, self._hand_back, self._list_plans = router, counts, hand_back, list_plans
        hooks = (self._learn, self._retire, self._give_back, self._hurry, Pulse(router.replays))
        self.overrides = [Override(name, device, *hooks) for name in ADAPTERS]
        self._retired: deque[Route] = deque(maxlen=MOST_ROUTES)
        self._resting: dict[Override, float] = {}  # handed back, until this time
        self._rest_s: dict[Override, float] = {}
        self._active = False
        self._closed = threading.Event()
        self._keeper: threading.Thread | None = None

    @property
    def handed_back(self) -> list[str]:
        return [override.name for override in list(self._resting)]

    def switch(self, *, on: bool) -> None:
        self._active = on
        for override in self.overrides:
            if on and override not in self._resting:
                override.install()
            else:
                override.remove()

    def settle(self) -> list[Route]:
        routes = [self._retired.popleft() for _ in range(len(self._retired))]
        routes += [route for override in self.overrides for route in list(override.routes.values())]
        return self.counts.settle(routes, self.router.executors)

    def close(self) -> None:
        """Restore PyTorch's kernels, send what is unsent, and say what happened."""
        if self._closed.is_set():
            return
        self._closed.set()
        self.switch(on=False)
        if self._keeper:
            self._keeper.join()
            self.router.close()
            self.settle()
            self.router.flush()
            with suppress(OSError, ValueError):
                print("\n".join(f"pretune: {line}" for line in self._summary()), file=sys.stderr)

    def abandon(self) -> None:
        """In a forked child, where our threads are gone and CUDA does not work."""
        self._closed.set()
        self.switch(on=False)

    def _summary(self) -> list[str]:
        line = "{served} calls served, {passed} passed through, {missed} missed".format(**self.counts.totals)
        if self._resting:
            line += f"; handed back to PyTorch: {', '.join(self.handed_back)}"
        digests = {executor.source.snapshot_digest for executor in self.router.executors.values() if executor}
        line += "".join(f"; snapshot {digest}" for digest in digests if digest)
        return [*(self.counts.plans_used() if self._list_plans else ()), line]

    def _learn(self, override: Override, arguments: Any, named: dict[str, Any]) -> Route:
        if self._keeper is None:
            self._keeper = threading.Thread(target=self._keep, name="pretune-counts", daemon=True)
            self._keeper.start()
            # A child of multiprocessing runs its finalizers, and no atexit handler.
            util.Finalize(None, self.close, exitpriority=1)
            atexit.register(self.close)
        return self.router.route(override.adapter, arguments, named)

    def _retire(self, route: Route) -> None:
        self._retired.append(route)

    def _hurry(self, routes: list[Route]) -> bool:
        return self._hand_back and self.router.hurry(routes)  # without handing back, no choice rests on timing

    def _give_back(self, override: Override) -> None:
        if self._hand_back and has_one_caller() and override not in self._resting:
            # It is watched again later, ever more rarely: the program may have come to other shapes.
            rest_s = self._rest_s[override] = min(_LONGEST_REST_S, 2 * self._rest_s.get(override, FIRST_REST_S / 2))
            self._resting[override] = time.monotonic() + rest_s
            _on_main_thread(self._refresh)

    def _refresh(self) -> None:
        self.switch(on=self._active)

    def _keep(self) -> None:
        missing: dict[Route, None] = {}
        ticks = 0
        while not self._closed.wait(TICK_S):
            ticks += 1
            missed = self.settle()
            if not self.router.waits:  # the fleet may have tuned them since
                missing |= dict.fromkeys(missed)
                while missing and ticks % RETRY_TICKS == 0:
                    self.router.resolve_soon(missing.popitem()[0])
            for override, until in list(self._resting.items()):
                if time.monotonic() > until and has_one_caller():
                    del self._resting[override]
                    override.watch()
                    _on_main_thread(self._refresh)
