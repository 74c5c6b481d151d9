"""One ATen operator, overridden: the path of every call, and the windows in which that path is watched."""

import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Protocol

import torch

from pretune.schema.bounded import Recent
from pretune.torch.eager.new_sizes import NewSizes
from pretune.torch.eager.payoff import Ledger, SharedSamples, Window
from pretune.torch.eager.registration import Registration
from pretune.torch.eager.router import Router
from pretune.torch.eager.routes import Route
from pretune.torch.eager.threads import note_caller
from pretune.torch.internals import C, hidden_from_dynamo
from pretune.torch.operators import ADAPTERS

MOST_ROUTES = 4096
WINDOW_CALLS = 256
FRUITLESS_ROUTES = 64  # a server that has met this many signatures and no plan is not tuned for this operator
_SAMPLE_EVERY = 16
_CALLS_BETWEEN_WINDOWS = 4096  # once judged, since watching a call costs host time
_MOST_UNSETTLED_WINDOWS = 8
NOT_TUNED, _NO_GAIN, _HOST_BOUND = "not tuned", "no plan beats PyTorch", "the program waits for the host"
# A subclass may redefine `shape`, or anything else that a signature reads.
are_plain = {torch.Tensor, torch.nn.Parameter, list, int, bool, float, type(None), torch.dtype}.issuperset


class Owner(Protocol):
    router: Router
    hands_back: bool
    samples: SharedSamples

    def learn(self, name: str, arguments: Any, named: dict[str, Any]) -> Route: ...
    def retire(self, route: Route) -> None: ...
    def hand_back(self, override: "Override", reason: str) -> None: ...
    def hand_back_untuned(self, override: "Override") -> None: ...


class Override:
    needs_plans = True  # to gain anything

    def __init__(self, name: str, device: str, owner: Owner) -> None:
        self.name, self._owner, self._on_gpu = name, owner, device == "cuda"
        self.routes = Recent[Any, Route](MOST_ROUTES, owner.retire)
        self.registration = Registration(name, device.upper(), self.kernel)
        self._signature, self._serve = ADAPTERS[name].signature, ADAPTERS[name].serve
        self._family, self._switches = ADAPTERS[name].family, ADAPTERS[name].switches
        self._hot = self.routes.hot
        self._keys = C.DispatchKeySet(getattr(C.DispatchKey, device.upper()))  # by now no other key is left
        self._original_kernel: Callable[..., Any]
        self._active = False
        self._missed_families = Recent[Hashable, bool](MOST_ROUTES)
        self._new_sizes = NewSizes(loaded_elsewhere=not owner.router.waits)
        self._put_off = Route(None, -1)  # one route counts all calls that are put off
        self._ledger = Ledger(owner.samples)
        self.watch()

    @property
    def has_plans(self) -> bool:
        return any(route.serving or route.wants_check for route in self.routes.values())

    def switch(self, *, on: bool) -> None:
        if on:
            self.registration.install()
        else:
            self.registration.remove()
        if self.registration.installed:
            self._original_kernel = partial(self.registration.original, self._keys)
        self._active = on

    def watch(self) -> None:
        """Start a window with the next calls."""
        self._until_sample = _SAMPLE_EVERY if self._owner.hands_back else 1 << 62
        self._window: Window | None = None
        self._settled, self._unsettled_windows, self._new_routes = True, 0, 0
        self._ledger.begin()

    def give_back(self, reason: str) -> None:
        self._owner.hand_back(self, reason)

    @hidden_from_dynamo
    def kernel(self, *arguments: Any, **named: Any) -> Any:
        if not (
            self._active and are_plain(map(type, arguments)) and (not named or are_plain(map(type, named.values())))
        ):
            return self._original_kernel(*arguments, **named)
        self._until_sample -= 1
        if self._until_sample <= 0:
            return self._sample(arguments, named)
        signature = self._signature(*arguments, **named)
        route = self._hot.get(signature) or self.routes.get(signature)
        if route is None:
            family, elements = self._family(*arguments, **named)
            family = family, (dtype := arguments[0].dtype), self._switches(dtype)
            if calls := self._calls_put_off(signature, family, elements):
                began, result = time.perf_counter(), self._original_kernel(*arguments, **named)
                if calls == 1:
                    self._new_sizes.note_first_call(family, (time.perf_counter() - began) * 1e6)
                return result
            route = self._add_route(signature, family, elements, arguments, named)
        route.calls += 1
        if route.on_call:
            route.on_call()
        if route.wants_check:
            route.check(arguments, named)
        if route.serving:
            if self._on_gpu and C._cuda_getDevice() != route.index:
                with torch.cuda.device(route.index):
                    result = self._serve(route.bound, self._original_kernel, arguments, named)
            else:
                result = self._serve(route.bound, self._original_kernel, arguments, named)
            if result is not None:
                route.served += 1
                return result
        return self._original_kernel(*arguments, **named)

    def _calls_put_off(self, signature: Any, family: Hashable, elements: int) -> int:
        calls = self._new_sizes.put_off(signature, family, elements, self._owner.samples.host_weight)
        if not calls or (self._on_gpu and C._cuda_isCurrentStreamCapturing()):  # a graph keeps what it captures
            return 0
        (self._hot.get(None) or self.routes.add(None, self._put_off)).calls += 1
        return calls

    def _add_route(self, signature: Any, family: Hashable, elements: int, arguments: Any, named: Any) -> Route:
        began, route = time.perf_counter(), self._owner.learn(self.name, arguments, named)
        host_us, is_known = (time.perf_counter() - began) * 1e6, False
        if route.bound and all(each.in_range and not each.must_stay for each in route.bound):
            is_known = self._new_sizes.note_lookup(family, elements, host_us, route.saved_us if route.serving else 0)
            self._ledger.finding_us += self._new_sizes.net_host_us(family)
        else:
            self._new_sizes.forget(family)
        return self._keep_route(signature, route, is_known=is_known)

    def _keep_route(self, signature: Any, route: Route, *, is_known: bool = False) -> Route:
        note_caller()
        missed = route.families if route.missed else ()
        # A new size of a family that has already missed does not restart the warm-up.
        self._settled &= is_known or bool(self._missed_families.get(missed))
        if missed:
            self._missed_families.add(missed, True)
        route = self.routes.add(signature, route)
        self._new_routes += 1
        is_due = self._new_routes == FRUITLESS_ROUTES and not self._owner.router.waits
        if is_due and not (self.has_plans or self._ledger.credit_us):
            self._owner.hand_back_untuned(self)
        return route

    def _sample(self, arguments: Any, named: dict[str, Any]) -> Any:
        """Make one call, and watch it."""
        window = self._window = self._window or Window(self._owner.samples)
        self._until_sample = _SAMPLE_EVERY + 2 * (len(window) % 2)  # or it might always land on one layer
        note_caller()
        if self._on_gpu and C._cuda_isCurrentStreamCapturing():
            return self.kernel(*arguments, **named)  # a graph pays no host time when it is replayed
        router = self._owner.router
        idle = router.is_idle(arguments[0].get_device())
        (replayed, _), began = router.replay_counts(), time.perf_counter()
        result = self.kernel(*arguments, **named)
        window.add((time.perf_counter() - began) * 1e6, idle=idle, replayed=router.replay_counts()[0] > replayed)
        if len(window) * _SAMPLE_EVERY >= WINDOW_CALLS:
            self._judge(window)
        return result

    def _judge(self, window: Window) -> None:
        routes = [(route, *route.take_window()) for route in self.routes.values()]
        settled = self._settled and not any(route.pending for route, _, _ in routes)
        calls, served = sum(calls for _, calls, _ in routes), sum(served for _, _, served in routes)
        saved_us = sum(served * route.saved_us for route, _, served in routes)
        baseline_us = sum(served * route.baseline_us for route, _, served in routes)
        gain_us = self._ledger.gain_us(window, served, calls - served, saved_us, baseline_us)
        self._ledger.begin()
        self._window, self._settled = None, True
        self._unsettled_windows = (
            0 if settled and not (served and window.saw_recording) else self._unsettled_windows + 1
        )
        # A program that is still meeting new shapes or addresses is warming up, unless it never stops.
        if 0 < self._unsettled_windows < _MOST_UNSETTLED_WINDOWS:
            return
        self._ledger.credit_us += sum(route.take_build_us() for route, _, _ in routes)
        self._until_sample = int(min(1 + self._ledger.charge(gain_us, calls), _CALLS_BETWEEN_WINDOWS))
        if gain_us <= 0 and not self._ledger.credit_us and not any(route.must_stay for route, _, _ in routes):
            untuned = any(route.missed for route, called, _ in routes if called)
            waited = served or any(called for route, called, _ in routes if route is self._put_off)
            self.give_back(_HOST_BOUND if waited else NOT_TUNED if untuned else _NO_GAIN)
