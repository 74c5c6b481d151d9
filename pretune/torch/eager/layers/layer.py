"""The site of all layers that make the same call: whether it is served, and its two passes if it is."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pretune.torch.binding import OUT_OF_MEMORY
from pretune.torch.eager.layers.calls import LayerCall
from pretune.torch.eager.layers.casts import cast, is_cast
from pretune.torch.eager.layers.matching import BackwardSite, matcher
from pretune.torch.internals import C, is_plain, is_transformed, is_under_hooks
from pretune.torch.sites.routes import Route
from pretune.torch.sites.site import Arguments, Site

_TOLLS_OF_AUTOGRAD = 0.5  # for running it in Python
_MOST_BETWEEN_REVIEWS = 64  # calls, of a layer that is not served
_TWINS = {"native_batch_norm": "cudnn_batch_norm", "native_batch_norm_backward": "cudnn_batch_norm_backward"}


class Layer:
    """It leaves its calls to PyTorch unless it is bound."""

    def __init__(self, arguments: Arguments, state: tuple[Any, ...], varying: int | None, *, frugal: bool) -> None:
        """If `frugal`, serving it must gain time, the host's counted in."""
        self._places = [place for place, each in enumerate(arguments) if isinstance(each, Tensor)]
        self.matches, self.state = matcher(arguments, varying), state
        self.trains = C.is_grad_enabled() and any(arguments[place].requires_grad for place in self._places)
        self._frugal = frugal
        self.passed = self.review_at = self._counted = 0  # calls that PyTorch made
        self._routes: list[tuple[Site, Route]] = []  # the forward pass's first
        self._fused: list[tuple[Site, Route]] = []  # each may replace one of those, and its lack is no miss
        self._casts: list[int] = []
        self._backward_calls: dict[str, Callable[..., Any]] = {}
        self._is_served = False

    def bind(self, call: Callable[..., LayerCall], sites: Mapping[str, Site], arguments: Arguments, dtype: Any) -> None:
        """`dtype` is what autocast casts the arguments to, if it does."""
        self._casts, self._dtype = [at for at in self._places if dtype and is_cast(arguments[at], dtype)], dtype
        self._sites, arguments = sites, self._as_if_cast(arguments)
        self.call = call(*arguments)
        self._site = sites[self.call.operators[0]]
        with torch.no_grad():
            self._route = self._site.route(self.call.forward(*arguments), {})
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
        results = self._site.serve(self._route, self.call.forward(*arguments), {})
        if results is None and not (self.trains and self.call.is_separable):
            return None
        if not self.trains:
            return results[0] if type(results) is tuple else results
        if results is None and self._site.operator.counter.under_override is None:
            self._route.count()
        y: Tensor = _record((self, function, results, arguments), *arguments[: self.call.inputs])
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
        for site, route in (*self._routes, *self._fused):
            if self.passed >= route.layers_build_at:
                site.operator.router.build(route)
            self.review_at = int(min(self.review_at, route.layers_build_at))
        if self._route.wants_check:
            with suppress(*OUT_OF_MEMORY), torch.no_grad():
                self._route.check(self.call.forward(*self._as_if_cast(arguments)), {})
        routes = self._best_routes()
        planned = [route for route in routes if route.is_planned]
        if not planned or self._lacks_backward or not (self.call.is_separable or planned == routes):
            return False
        gain_us = sum(route.gain_us if route in planned else -route.toll_us for route in routes)
        pays = not self._frugal or gain_us > self.trains * _TOLLS_OF_AUTOGRAD * self._route.toll_us
        self._is_served = pays or any(route.must_stay or route.spared_build_us for route in planned)
        self.review_at = 0 if self._is_served else self.review_at
        return self._is_served

    def _best_routes(self) -> list[Route]:
        routes, self._backward_calls = {site.operator.name: route for site, route in self._routes}, {}
        for site, fused in self._fused:
            plain = routes[site.operator.adapter.replaces]
            if fused.is_planned and fused.gain_us >= plain.gain_us * plain.is_planned:
                routes[site.operator.adapter.replaces] = fused
            else:
                self._backward_calls[site.operator.name] = site.original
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

    def _backward_call(self, name: str) -> Callable[..., Any]:
        if name not in self._backward_calls:
            self._backward_calls[name] = BackwardSite(self._sites[name].operator, self._sites[name].original).call
        return self._backward_calls[name]

    def _as_if_cast(self, arguments: Arguments) -> Arguments:
        return [each.to(self._dtype) if place in self._casts else each for place, each in enumerate(arguments)]

    def gradients(self, context: Any, grad: Tensor) -> Sequence[Tensor | None]:
        wanted, sites = context.needs_input_grad[1:], self._sites
        if is_dynamo_compiling() or type(grad) is not Tensor or is_transformed():
            return self.call.backward(lambda name: sites[name].original, wanted, grad, *context.saved_tensors)
        if not _engine.is_checkpoint_valid():  # only some inputs' gradients were asked for
            nodes = dict(zip(self._places, context.next_functions, strict=True))
            wanted = [each and _is_needed(nodes[place][0]) for place, each in enumerate(wanted)]
        is_usual = is_plain(grad) and not C.is_grad_enabled() and not C._is_torch_function_mode_enabled()
        if is_usual and C._is_any_autocast_enabled():  # which would cast PyTorch's products
            is_usual = self._dtype is not None or not self.call.is_separable
        aten = self._backward_call if is_usual else (lambda name: sites[name].original)
        return self.call.backward(aten, wanted, grad, *context.saved_tensors)


def _is_needed(node: Any) -> bool:
    try:
        return bool(C._will_engine_execute_node(node))
    except RuntimeError:  # it refuses to say so of a leaf whose gradient is to be returned
        return True


class _Served(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, made: tuple[Layer, Callable[..., Tensor], Any, Arguments], *inputs: Any) -> Any:
        layer, function, results, arguments = made
        context.layer = layer
        context.set_materialize_grads(False)
        context.save_for_backward(*layer.call.saved(arguments, results))
        if results is None:
            return function(*arguments).detach()
        return results[0] if type(results) is tuple else results

    @staticmethod
    def backward(context: Any, grad: Tensor | None) -> Any:
        layer = context.layer
        return None, *([None] * layer.call.inputs if grad is None else layer.gradients(context, grad))


_Served._backward_cls.apply = _Served.backward  # past a wrapper that only finds it
_record = super(torch.autograd.Function, _Served).apply  # past the checks for transforms, under which no plan runs
_engine = torch.autograd.Variable._execution_engine
