"""The site in PyTorch's dispatch table, which sees an operator's calls from anywhere and costs each some host time."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pretune.torch.eager.registration import Registration
from pretune.torch.internals import C
from pretune.torch.sites.routes import Route, toll_us
from pretune.torch.sites.site import Arguments, Named, Operator, Site

MOST_SIGNATURES_AWAITED = 64  # an operator that has met this many is judged although new ones still come
_LOOKUP_US = 200.0  # the host's time for each further one
_CALL_US = 50.0  # and for any call within a model, where little of it is in the CPU's caches
_NOT_TUNED, _NO_GAIN, _TOO_LITTLE = "not tuned", "no plan beats PyTorch", "its plans save too little"

OnCall = Callable[[Arguments, bool], None]  # takes a call's arguments, and whether its operator is due to be judged


class Override(Site):
    stake_us = 0.0  # what it may lose while waiting for new sizes, where no gate could call it back for them

    def __init__(self, operator: Operator, device: str, on_call: OnCall) -> None:
        self.name, self._on_call = operator.name, on_call
        self.registration = Registration(self.name, device.upper(), self.call)
        self._keys = C.DispatchKeySet(getattr(C.DispatchKey, device.upper()))  # by now no other key is left
        super().__init__(operator, lambda *given, **named: self.registration.original(self._keys, *given, **named))
        self.watch()

    def watch(self) -> None:
        """Count afresh what the override saves and costs."""
        self.handed_back: str | None = None  # the reason
        self.balance_us = 0.0
        self._met: set[Route] = set()
        self._has_news = self._must_stay = False

    def register(self, *, on: bool) -> None:
        """No other thread may be in an operator."""
        if on:
            self.registration.install()
        else:
            self.registration.remove()
        self._use(self.registration, on=on)

    def judge(self, *, may_return: bool) -> str | None:
        """Why the operator should be handed back now, if it should."""
        is_warming_up, self._has_news = self._has_news and len(self._met) < MOST_SIGNATURES_AWAITED, False
        pays = self.balance_us > (0 if may_return else -self.stake_us)
        if self.handed_back or not self._met or is_warming_up or self._must_stay or pays:
            return None
        if any(route.is_planned for route in self._met):
            return _TOO_LITTLE
        return _NOT_TUNED if any(route.missed or route.pending for route in self._met) else _NO_GAIN

    def takes(self, arguments: Arguments, named: Named) -> bool:
        return self.operator.under_override is not None and super().takes(arguments, named)

    def run(self, route: Route, arguments: Arguments, named: Named) -> Any:
        result = self.serve(route, arguments, named)
        if result is None:
            route.count()
        self._charge(route, arguments, served=result is not None)
        return self.original(*arguments, **named) if result is None else result

    def _charge(self, route: Route, arguments: Arguments, *, served: bool) -> None:
        self.balance_us -= toll_us(_CALL_US, route.baseline_us)
        if served:
            self.balance_us += route.saved_us
            if route.spared_build_us and route.sizes_vary:
                self.balance_us, route.spared_build_us = self.balance_us + route.spared_build_us, 0.0
            self._must_stay |= route.must_stay
        is_new = len(self._met) < MOST_SIGNATURES_AWAITED and route not in self._met
        if is_new:
            self._met.add(route)
            self._has_news = True
        elif route.calls == 1 and not (served and self.operator.adapter.plans_each_size):
            self.balance_us -= _LOOKUP_US
        self._on_call(arguments, is_new and len(self._met) == MOST_SIGNATURES_AWAITED)

    def _use(self, registration: Registration, *, on: bool) -> None:
        if registration.installed:
            self.original = partial(registration.original, self._keys)
        self.operator.under_override = self.original if on and registration.installed else None
