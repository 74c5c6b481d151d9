"""The site of all layers that make the same call: whether it is served, and its forward pass if it is."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from math import ceil, inf
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from pretune.torch.binding import OUT_OF_MEMORY
from pretune.torch.eager.layers.backward import Backward, record
from pretune.torch.eager.layers.calls import LayerCall
from pretune.torch.eager.layers.casts import cast, is_cast
from pretune.torch.eager.layers.matching import matcher
from pretune.torch.internals import C, is_under_hooks
from pretune.torch.sites.routes import Route, repays
from pretune.torch.sites.site import Arguments, Site

_MOST_BETWEEN_REVIEWS = 64  # calls, of a layer that is not served
_TWINS = {"native_batch_norm": "cudnn_batch_norm", "native_batch_norm_backward": "cudnn_batch_norm_backward"}


class Layer:
    """It leaves its calls to PyTorch unless it is bound."""

    def __init__(self, arguments: Arguments, state: tuple[Any, ...], varying: int | None) -> None:
        self._places = [place for place, each in enumerate(arguments) if isinstance(each, Tensor)]
        self.matches, self.state = matcher(arguments, varying), state
        self.outline = arguments[0].shape, C.is_grad_enabled()
        self.trains = C.is_grad_enabled() and any(arguments[place].requires_grad for place in self._places)
        self.passed = self.review_at = self._counted = 0  # calls that PyTorch made
        self._routes: list[tuple[Site, Route]] = []  # the forward pass's first
        self._fused: list[tuple[Site, Route]] = []  # each may replace one of those, and its lack is no miss
        self._casts: list[int] = []
        self._is_served = self._is_direct = False

    def bind(self, call: Callable[..., LayerCall], sites: Mapping[str, Site], arguments: Arguments, dtype: Any) -> None:
        """`dtype` is what autocast casts the arguments to, if it does."""
        self._casts, self._dtype = [at for at in self._places if dtype and is_cast(arguments[at], dtype)], dtype
        self._sites, arguments = sites, self._as_if_cast(arguments)
        self.call = call(*arguments)
        self._site = sites[self.call.operators[0]]
        self._backward = Backward(self.call, sites, self._places, is_cast=dtype is not None)
        with torch.no_grad():
            self._route = self._site.route(posed := self.call.forward(*arguments), {})
        places = {id(each): place for place, each in enumerate(arguments)}
        self._tensors_as_posed = itemgetter(*(places.get(id(each), 0) for each in posed))
        self._routes, self._lacks_backward = [(self._site, self._route)], self.trains

    def run(self, function: Callable[..., Tensor], arguments: Arguments) -> Tensor | None:
        """None if PyTorch has to make the call. Checkpointing repeats a call under hooks, and needs the same saved
        tensors whether or not a plan has come since, so those calls are always PyTorch's."""
        if not (self._is_served or self._review(arguments)):
            return self._recorded(function, arguments) if self._fused and self._route.on_call else None
        if self.trains and is_under_hooks():
            return None
        if self._casts:
            arguments = list(arguments)
            for place in self._casts:
                arguments[place] = cast(arguments[place], self._dtype)
        route = self._route
        if self._is_direct and (route.index < 0 or C._cuda_getDevice() == route.index):  # all that the site would do
            results = route.bound[0].run(self._tensors_as_posed(arguments), None, self.call.scalars or (), False)
            route.calls += (served := results is not None)
            route.served += served
        else:
            results = self._site.serve(route, self.call.forward(*arguments), {})
            if self.call.is_reshaped and results is not None:
                results[0].resize_(arguments[0].shape)  # a view could not be changed in place later
        if results is None and not (self.trains and self.call.is_separable):
            return None
        if not self.trains:
            return results[0] if type(results) is tuple else results
        if results is None and self._site.operator.counter.under_override is None:
            route.count()
        y: Tensor = record((self._backward, function, results, arguments), *arguments[: self.call.inputs])
        return y

    def settle(self) -> None:
        """Count the calls that PyTorch made where no override did. A backward pass is taken to follow in training."""
        calls = self.passed - self._counted
        self._counted += calls
        for site, route in self._routes:
            twin = self._sites.get(_TWINS.get(site.operator.name, ""), site)
            if site.operator.counter.under_override is None or twin.operator.counter.under_override is None:
                route.calls += calls

    def _review(self, arguments: Arguments) -> bool:
        """Whether to serve the layer from now on."""
        self.review_at = self.passed + min(_MOST_BETWEEN_REVIEWS, 4 * max(0, self.passed - 1))
        if not self._routes:
            return False
        if self._lacks_backward and self._route.bound:
            with suppress(*OUT_OF_MEMORY):
                self._look_ahead(self._as_if_cast(arguments))
        if self._route.on_call:  # a recording, which sees the calls in the overrides
            self.review_at = 0
            return False
        if self._route.wants_check:
            with suppress(*OUT_OF_MEMORY), torch.no_grad():
                self._route.check(self.call.forward(*self._as_if_cast(arguments)), {})
        routes = self._best_routes()
        planned = [route for route in routes if route.is_planned]
        if not planned or self._lacks_backward or not (self.call.is_separable or planned == routes):
            return False
        if not repays(routes, self.call.host_us[self.trains]):
            return False
        if (due := min(route.build_at for route in planned)) < inf:
            if self.passed < due:
                self.review_at = min(self.review_at, ceil(due))
                return False
            for route in (route for route in planned if route.build_at < inf):
                self._site.operator.router.build(route)
            return self._review(arguments)
        self._is_direct = self._route.serving and not (self.trains or self.call.scalars is None)
        self._is_served, self.review_at = True, 0
        return True

    def _best_routes(self) -> list[Route]:
        routes, declined = {site.operator.name: route for site, route in self._routes}, set()
        for site, fused in self._fused:
            plain = routes[site.operator.adapter.replaces]
            if fused.is_planned and fused.worth_us > plain.worth_us * plain.is_planned:
                routes[site.operator.adapter.replaces] = fused
            else:
                declined.add(site.operator.name)
        self._backward.declined = declined
        return list(routes.values())

    def _recorded(self, function: Callable[..., Tensor], arguments: Arguments) -> Tensor:
        """PyTorch's call. No override sees the fused problems, so they are counted here if a backward pass comes."""
        y = function(*arguments)
        for _, route in () if is_under_hooks() else self._fused:
            y.register_hook(lambda _, count=route.on_call: count and count())
        return y

    def _look_ahead(self, arguments: Arguments) -> None:
        """Find the backward pass's routes, on tensors that hold no values."""
        wanted = [isinstance(each, Tensor) and each.requires_grad for each in arguments]
        found: list[tuple[Site, Route]] = []
        fused: list[tuple[Site, Route]] = []

        def look_up(name: str, *given: Any) -> Any:
            site = self._sites[name]
            is_fused = bool(site.operator.adapter.replaces)
            (fused if is_fused else found).append((site, site.route(given, {})))
            return None if is_fused else (None, None, None)

        with torch.no_grad():
            layouts = self._route.bound[0].results
            made = tuple(arguments[0].new_empty_strided(shape, strides, dtype=it) for shape, strides, it in layouts)
            results = made if len(made) > 1 else made[0]
            grad, saved = made[0], self.call.saved(arguments, results)
            self.call.backward(lambda name: partial(look_up, name), wanted, grad, *saved)
        self._routes, self._fused, self._lacks_backward = [self._routes[0], *found], fused, False

    def _as_if_cast(self, arguments: Arguments) -> Arguments:
        return [each.to(self._dtype) if place in self._casts else each for place, each in enumerate(arguments)]
