"""One aten operator, overridden: the path of every call, and the judgement of whether that path pays."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from pretune.torch.adapters import ADAPTERS, overload
from pretune.torch.internals import C, hidden_from_dynamo
from pretune.torch.routes import Route

MOST_ROUTES = 4096
WINDOW_CALLS = 256
_SAMPLE_EVERY = 16
_CALLS_BETWEEN_WINDOWS = 4096  # once judged; asking whether the GPU is idle costs as much as a call
_MOST_UNSETTLED_WINDOWS = 8
_SERVED_COST_US, _PASSED_COST_US = 8.0, 16.0  # host time that the override adds to a call

_callers: set[int] = set()  # the threads seen in any override


def pays(saved_us: float, served: int, passed: int, idle_share: float) -> bool:
    """GPU time counts while the GPU is what the program waits for, and host time while the GPU stands idle."""
    return saved_us * (1 - idle_share) > (served * _SERVED_COST_US + passed * _PASSED_COST_US) * idle_share


def has_one_caller() -> bool:
    """Whether only the main thread calls, with autograd's own threads while it waits for them."""
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    return not any(thread.ident in _callers and not isinstance(thread, threading._DummyThread) for thread in others)


class Override:
    """`learn` makes the route for a new signature, `retire` takes one that is dropped, and `unprofitable` is told when
    a window of calls has not paid."""

    def __init__(
        self,
        name: str,
        device: str,
        learn: Callable[["Override", Any, dict[str, Any]], Route],
        retire: Callable[[Route], None],
        unprofitable: Callable[["Override"], None],
    ) -> None:
        self.name, self.adapter = name, ADAPTERS[name]
        self.routes: dict[Any, Route] = {}
        self._key, self._on_gpu = device.upper(), device == "cuda"
        self._learn, self._retire, self._unprofitable = learn, retire, unprofitable
        self._signature, self._serve = self.adapter.signature, self.adapter.serve
        self._pytorchs = torch.library.get_kernel(overload(name), self._key).call_boxed
        self._library: Any = None
        self._ours: Any = None
        self._until_sample = _SAMPLE_EVERY
        self._unsettled_windows = 0
        self._begin_window()

    @property
    def installed(self) -> bool:
        return self._library is not None

    def install(self) -> None:
        if self._library is None:
            self._library = torch.library.Library("aten", "IMPL")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                self._library.impl(self.name, self.kernel, self._key, with_keyset=True)
            self._begin_window()

    def watch(self) -> None:
        """Start a window with the next calls."""
        self._until_sample = _SAMPLE_EVERY

    def remove(self) -> None:
        if self._library is not None:
            # This may run inside a call of the kernel, which the dispatcher would free under it.
            self._ours = torch.library.get_kernel(overload(self.name), self._key)
            self._library._destroy()
            self._library = None

    @hidden_from_dynamo
    def kernel(self, keyset: Any, *arguments: Any, **named: Any) -> Any:
        signature = self._signature(*arguments, **named)
        route = self.routes.get(signature) or self._add_route(signature, arguments, named)
        route.calls += 1
        self._until_sample -= 1
        if self._until_sample <= 0:
            self._sample()
        if route.serving:
            if self._on_gpu and C._cuda_getDevice() != route.index:
                with torch.cuda.device(route.index):
                    result = self._serve(route.sites, self._pytorchs, keyset, *arguments, **named)
            else:
                result = self._serve(route.sites, self._pytorchs, keyset, *arguments, **named)
            if result is not None:
                route.served += 1
                return result
        return self._pytorchs(keyset, *arguments, **named)

    def _add_route(self, signature: Any, arguments: Any, named: dict[str, Any]) -> Route:
        _callers.add(threading.get_ident())
        self._settled = False
        route = self.routes.setdefault(signature, self._learn(self, arguments, named))
        if len(self.routes) > MOST_ROUTES and (oldest := self.routes.pop(next(iter(self.routes)), None)):
            self._retire(oldest)
        return route

    def _sample(self) -> None:
        self._until_sample = _SAMPLE_EVERY + (1 if self._samples % 2 else -1)  # or it might always land on one layer
        _callers.add(threading.get_ident())
        if self._on_gpu and C._cuda_isCurrentStreamCapturing():
            return  # a graph pays no host time when it is replayed
        self._samples += 1
        self._idle += self._on_gpu and torch.cuda.current_stream().query()
        if self._samples * _SAMPLE_EVERY >= WINDOW_CALLS:
            self._end_window()

    def _end_window(self) -> None:
        routes = [(route, *route.take_window()) for route in list(self.routes.values())]
        settled = self._settled and not any(route.pending for route, _, _ in routes)
        self._unsettled_windows = 0 if settled else self._unsettled_windows + 1
        # A program that is still meeting new shapes is warming up, unless it never stops.
        if settled or self._unsettled_windows >= _MOST_UNSETTLED_WINDOWS:
            served = sum(served for _, _, served in routes)
            passed = sum(calls for _, calls, _ in routes) - served
            saved_us = sum(served * route.saved_us for route, _, served in routes)
            if not any(route.must_stay for route, _, _ in routes) and not pays(
                saved_us, served, passed, self._idle / self._samples
            ):
                self._unprofitable(self)
            self._until_sample = _CALLS_BETWEEN_WINDOWS
        self._begin_window()

    def _begin_window(self) -> None:
        self._samples, self._idle, self._settled = 0, 0, True
