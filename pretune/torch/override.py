"""One aten operator, overridden: the path of every call, and the windows in which that path is watched."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from pretune.schema.bounded import remember
from pretune.torch.adapters import ADAPTERS, overload
from pretune.torch.internals import C, hidden_from_dynamo, stream_is_idle
from pretune.torch.payoff import Pulse, Window, pays
from pretune.torch.routes import Route
from pretune.torch.threads import has_one_caller, note_caller

__all__ = ["MOST_ROUTES", "WINDOW_CALLS", "Override", "has_one_caller", "pays"]

MOST_ROUTES = 4096
WINDOW_CALLS = 256
_SAMPLE_EVERY = 16
_CALLS_BETWEEN_WINDOWS = 4096  # once judged, since watching a call costs host time
_MOST_UNSETTLED_WINDOWS = 8


class Override:
    """`learn` makes the route for a new signature, `retire` takes one that is dropped, and `unprofitable` is told when
    a window of calls has not paid. `hurry` gets the routes of a window that replays would have helped, and says
    whether any of them is about to become cheaper."""

    def __init__(
        self,
        name: str,
        device: str,
        learn: Callable[["Override", Any, dict[str, Any]], Route],
        retire: Callable[[Route], None],
        unprofitable: Callable[["Override"], None],
        hurry: Callable[[list[Route]], bool] = lambda routes: False,
        pulse: Pulse | None = None,
    ) -> None:
        self.name, self.adapter = name, ADAPTERS[name]
        self.routes: dict[Any, Route] = {}
        self._key, self._on_gpu = device.upper(), device == "cuda"
        self._learn, self._retire, self._unprofitable, self._hurry = learn, retire, unprofitable, hurry
        self._pulse = pulse or Pulse()
        self._signature, self._serve = self.adapter.signature, self.adapter.serve
        self._pytorchs = torch.library.get_kernel(overload(name), self._key).call_boxed
        self._keys = C.DispatchKeySet(getattr(C.DispatchKey, self._key))  # by a back end's turn no other key is left
        self._library: Any = None
        self._ours: Any = None
        self._until_sample = _SAMPLE_EVERY
        self._unsettled_windows = 0
        self._window: Window | None = None
        self._settled = True

    @property
    def installed(self) -> bool:
        return self._library is not None

    def install(self) -> None:
        if not self.installed:
            self._library = torch.library.Library("aten", "IMPL")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                self._library.impl(self.name, self.kernel, self._key)

    def watch(self) -> None:
        """Start a window with the next calls."""
        self._until_sample, self._window = _SAMPLE_EVERY, None

    def remove(self) -> None:
        if self.installed:
            # This may run inside a call of the kernel, which the dispatcher would free under it.
            self._ours = torch.library.get_kernel(overload(self.name), self._key)
            self._library._destroy()
            self._library = None

    @hidden_from_dynamo
    def kernel(self, *arguments: Any, **named: Any) -> Any:
        self._until_sample -= 1
        if self._until_sample <= 0:
            return self._sample(arguments, named)
        signature = self._signature(*arguments, **named)
        route = self.routes.get(signature) or self._add_route(signature, arguments, named)
        route.calls += 1
        if route.serving:
            if self._on_gpu and C._cuda_getDevice() != route.index:
                with torch.cuda.device(route.index):
                    result = self._serve(route.sites, self._pytorchs, self._keys, *arguments, **named)
            else:
                result = self._serve(route.sites, self._pytorchs, self._keys, *arguments, **named)
            if result is not None:
                route.served += 1
                return result
        return self._pytorchs(self._keys, *arguments, **named)

    def _add_route(self, signature: Any, arguments: Any, named: dict[str, Any]) -> Route:
        note_caller()
        self._settled = False
        return remember(self.routes, signature, self._learn(self, arguments, named), MOST_ROUTES, self._retire)

    def _sample(self, arguments: Any, named: dict[str, Any]) -> Any:
        """Make one call, and watch it."""
        window = self._window = self._window or Window(self._pulse)
        self._until_sample = _SAMPLE_EVERY + 2 * (len(window) % 2)  # or it might always land on one layer
        note_caller()
        if self._on_gpu and C._cuda_isCurrentStreamCapturing():
            return self.kernel(*arguments, **named)  # a graph pays no host time when it is replayed
        idle = self._on_gpu and stream_is_idle()
        (replayed, _), began = self._pulse.replays(), time.perf_counter()
        result = self.kernel(*arguments, **named)
        window.add((time.perf_counter() - began) * 1e6, idle=idle, replayed=self._pulse.replays()[0] > replayed)
        if len(window) * _SAMPLE_EVERY >= WINDOW_CALLS:
            self._judge(window)
        return result

    def _judge(self, window: Window) -> None:
        routes = [(route, *route.take_window()) for route in list(self.routes.values())]
        settled = self._settled and not any(route.pending for route, _, _ in routes)
        self._window, self._settled = None, True
        calls, served = sum(calls for _, calls, _ in routes), sum(served for _, _, served in routes)
        saved_us = sum(served * route.saved_us for route, _, served in routes)
        if settled and window.wants_replays(saved_us, calls):
            settled = not self._hurry([route for route, called, _ in routes if called])
        self._unsettled_windows = 0 if settled and not window.saw_recording else self._unsettled_windows + 1
        # A program that is still meeting new shapes or addresses is warming up, unless it never stops.
        if not 0 < self._unsettled_windows < _MOST_UNSETTLED_WINDOWS:
            if not any(route.must_stay for route, _, _ in routes) and not window.paid(saved_us, served, calls - served):
                self._unprofitable(self)
            self._until_sample = _CALLS_BETWEEN_WINDOWS
