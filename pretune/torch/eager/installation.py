"""The overrides of one process, with the thread that counts their calls and takes back those that were handed back."""

import atexit
import ctypes
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import util
from typing import Any

from pretune.schema.aten import attention, cross_entropy
from pretune.schema.problem import Problem
from pretune.torch.eager.attention.override import AttentionOverride
from pretune.torch.eager.call_counts import CallCounts
from pretune.torch.eager.composite import CompositeOverride
from pretune.torch.eager.override import MOST_ROUTES, NOT_TUNED, Override
from pretune.torch.eager.payoff import SharedSamples
from pretune.torch.eager.router import Router
from pretune.torch.eager.routes import Route
from pretune.torch.eager.threads import has_one_caller
from pretune.torch.internals import hidden_from_dynamo
from pretune.torch.operators import ADAPTERS

TICK_S = 1.0
RETRY_TICKS = 10
FIRST_REST_S, _LONGEST_REST_S = 30.0, 600.0
_OVERRIDES = {attention.NAME: AttentionOverride, cross_entropy.NAME: CompositeOverride}

MakeCounter = Callable[[Sequence[Problem]], Callable[[], None]]  # gives what to run at each call that poses these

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
    def __init__(
        self, router: Router, recorder: MakeCounter | None, device: str, hands_back: bool, list_plans: bool
    ) -> None:
        self.router, self.recorder, self.hands_back, self._list_plans = router, recorder, hands_back, list_plans
        self.counts, self.samples = CallCounts(), SharedSamples(router.replay_counts)
        names = [name for name, adapter in ADAPTERS.items() if device == "cuda" or not adapter.gpu_only]
        self.overrides = [_OVERRIDES.get(name, Override)(name, device, self) for name in names]
        router.on_late_plan = self._take_back_for
        self._retired: deque[Route] = deque(maxlen=MOST_ROUTES)
        self._resting: dict[Override, tuple[float, str]] = {}  # handed back: until when, and why
        self._rest_s: dict[Override, float] = {}
        self._active = False
        self._closed = threading.Event()
        self._keeper: threading.Thread | None = None

    @property
    def handed_back(self) -> list[str]:
        return [override.name for override in list(self._resting)]

    @property
    def was_called(self) -> bool:
        return self._keeper is not None

    def switch(self, *, on: bool) -> None:
        self._active = on
        for override in self.overrides:
            override.switch(on=on and override not in self._resting)

    def settle(self) -> list[Route]:
        routes = [self._retired.popleft() for _ in range(len(self._retired))]
        routes += [route for override in self.overrides for route in override.routes.values()]
        return self.counts.settle(routes, self.router.executors)

    def close(self) -> None:
        """Restore PyTorch's kernels, and report."""
        if self._closed.is_set():
            return
        self._closed.set()
        self.switch(on=False)
        if self._keeper:
            self._keeper.join()
            self.router.close()
            self.report()

    def report(self) -> None:
        """Send the misses that are unsent, and print the counts. Other threads may still be calling."""
        if self._keeper:
            self.settle()
            self.router.flush()
            with suppress(OSError, ValueError):
                print("\n".join(f"pretune: {line}" for line in self._summary()), file=sys.stderr)

    def abandon(self) -> None:
        """In a forked child, where our threads are gone and our connections are the parent's."""
        self._closed.set()
        self.switch(on=False)

    def learn(self, name: str, arguments: Any, named: dict[str, Any]) -> Route:
        if self._keeper is None:
            self._keeper = threading.Thread(target=self._keep, name="pretune-counts", daemon=True)
            self._keeper.start()
            # A child of multiprocessing runs its finalizers, and no atexit handler.
            util.Finalize(None, self.close, exitpriority=1)
            atexit.register(self.close)
        route = self.router.route(name, arguments, named, pose_now=self.recorder is not None)
        if self.recorder and route.bound:
            route.on_call = self.recorder([each.problem for each in route.bound])
        return route

    def retire(self, route: Route) -> None:
        self._retired.append(route)

    def hand_back(self, override: Override, reason: str) -> None:
        if self.hands_back and has_one_caller() and override not in self._resting:
            # It is watched again later, ever more rarely: the program may have come to other shapes.
            rest_s = self._rest_s[override] = min(_LONGEST_REST_S, 2 * self._rest_s.get(override, FIRST_REST_S / 2))
            self._resting[override] = (time.monotonic() + rest_s, reason)
            _on_main_thread(partial(self._refresh, override))

    def hand_back_untuned(self, override: Override) -> None:
        """An operator with one call in a request would take as many requests to tell, so with no plans all go."""
        override.give_back(NOT_TUNED)
        if not any(other.has_plans for other in self.overrides):
            for other in self.overrides:
                if other.needs_plans and any(route.missed or route.pending for route in other.routes.values()):
                    other.give_back(NOT_TUNED)

    def _take_back_for(self, route: Route) -> None:
        """A plan has come for a call whose operator may have been handed back while it was looked up."""
        for override in list(self._resting):
            if route in override.routes.values():
                self._take_back(override)

    def _take_back(self, override: Override) -> None:
        if has_one_caller() and self._resting.pop(override, None) is not None:
            override.watch()
            _on_main_thread(partial(self._refresh, override))

    def _refresh(self, override: Override) -> None:
        override.switch(on=self._active and override not in self._resting)

    def _summary(self) -> list[str]:
        parts = ["{served} calls served, {passed} passed through, {missed} missed".format(**self.counts.totals)]
        if self.counts.saved_us > 0:
            parts.append(
                f"about {self.counts.saved_us / 1e3:,.{3 if self.counts.saved_us < 1e4 else 0}f} ms of GPU time saved"
            )
        reasons = [f"{override.name} ({reason})" for override, (_, reason) in self._resting.items()]
        parts += [f"handed back to PyTorch: {', '.join(reasons)}"] if reasons else []
        contested = [override.name for override in self.overrides if override.registration.is_contested()]
        parts += [f"left to another library's override: {', '.join(contested)}"] if contested else []
        parts += {f"replays off: {each.obstacle}" for each in self.router.replays if each.obstacle}
        digests = {executor.source.snapshot_digest for executor in self.router.executors.values() if executor}
        parts += [f"snapshot {digest}" for digest in digests if digest]
        return [*(self.counts.plans_used() if self._list_plans else ()), "; ".join(parts)]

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
            for override, (until, _) in list(self._resting.items()):
                if time.monotonic() > until:
                    self._take_back(override)
