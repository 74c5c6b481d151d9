"""Attention in compiled code, where PyTorch has already chosen a back end and each pass is a call of its own.

With no mask and no dropout, all that the passes share is y and the rows' statistics. Those mean the same to every plan
and back end, so either pass may be PyTorch's.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from pretune.runtime.choice import Choice
from pretune.schema.errors import PlanError
from pretune.schema.plan import PyTorchPlan
from pretune.torch.eager.attention.planned import HOST_US, PlannedAttention
from pretune.torch.inductor.line import LineSite
from pretune.torch.internals import overload
from pretune.torch.operators.attention import is_ours_to_choose, pytorchs_choice, signature
from pretune.torch.sites.routes import Route
from pretune.torch.sites.site import Arguments, Named, Operator

_FORWARD = {
    "_scaled_dot_product_cudnn_attention": SDPBackend.CUDNN_ATTENTION,
    "_scaled_dot_product_flash_attention": SDPBackend.FLASH_ATTENTION,
    "_scaled_dot_product_flash_attention_for_cpu": SDPBackend.FLASH_ATTENTION,
}
ATTENTION_OPERATORS = {name + form: backend for name, backend in _FORWARD.items() for form in ("", "_backward")}


class _Served(NamedTuple):
    choice: Choice
    planned: PlannedAttention
    results: Sequence[Any]  # the operator's on the meta device, which is how Inductor expects them


class AttentionSite(LineSite):
    host_us = HOST_US[0]

    def __init__(self, operator: Operator, name: str, key: str, is_fixed: bool, training: bool) -> None:
        super().__init__(operator, name, overload(name), key, is_fixed=is_fixed)
        self._is_backward = name.endswith("backward")
        self._backend, self._training = ATTENTION_OPERATORS[name], training or self._is_backward

    def _is_counted_elsewhere(self) -> bool:
        return self._is_backward  # a problem holds both passes

    def _look(self, arguments: Arguments, named: Named) -> Any:
        given = {name: each for (name, _), each in zip(self._positional, arguments, strict=True)} | named
        route, results = self._route_of(given), None
        if self._note(route) and route and self._may_bypass_dispatcher(arguments):
            with suppress(RuntimeError, MemoryError, PlanError):
                results = self._launch(route, given, arguments, named)
        if route and not self._is_counted_elsewhere():
            route.count()
            route.served += results is not None
        return results or self.original(*arguments, **named)

    def _route_of(self, given: Named) -> Route | None:
        q, k, v, causal = given["query"], given["key"], given["value"], given.get("is_causal", False)
        has_mask = given.get("attn_bias", given.get("attn_mask")) is not None
        if has_mask or given.get("dropout_p") or given.get("return_debug_mask") or not is_ours_to_choose():
            return None
        if q.dim() != 4 or (causal and q.size(2) != k.size(2)):
            return None  # the back ends put such a triangle in different corners
        call, options = (
            (q, k, v, None, 0.0, causal),
            {"scale": given.get("scale"), "enable_gqa": q.size(1) != k.size(1)},
        )
        known = signature(*call, *options.values())[:-1], self._training, self._backend
        if route := self.operator.routes.get(known):
            return route
        if pytorchs_choice(*call, **options) != self._backend:  # the program has chosen
            return None
        route = self.operator.learn(self.operator.name, call, options | {"training": self._training})
        route.dispatch = {}
        route.check(call, options)
        return self.operator.routes.add(known, route)

    def _launch(self, route: Route, given: Named, arguments: Arguments, named: Named) -> tuple[Any, ...] | None:
        q, k, v = given["query"], given["key"], given["value"]
        if route.wants_check:
            route.check((q, k, v), {"enable_gqa": q.size(1) != k.size(1)})
        bound = route.bound[0] if route.serving else None
        if not (bound and bound.choice) or bound.in_range or bound.is_short_of_memory:
            return None
        if isinstance(bound.choice.plan, PyTorchPlan):
            return None
        served: _Served | None = route.dispatch.get(self)
        if served is None or served.choice is not bound.choice:
            expected = self.original(*map(_on_meta, arguments), **named)
            served = route.dispatch[self] = _Served(bound.choice, PlannedAttention(bound, bound.choice), expected)
        if self._is_backward:
            dy, stats = given["grad_out"], given["logsumexp"].view(q.shape[:3])
            made: tuple[Tensor, ...] = served.planned.gradients(dy, q, k, v, given["out"], stats, None, None)
        else:
            tensors = served.planned.forward(q, k, v, None) or {}
            made = tuple(tensors[name] for name in ("y", "stats") if name in tensors)
        unused = [_new_like(each, q) if isinstance(each, Tensor) else each for each in served.results[len(made) :]]
        return (*map(_laid_out_as, served.results, made), *unused) if made else None


def _on_meta(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return torch.empty_strided(argument.shape, argument.stride(), dtype=argument.dtype, device="meta")


def _new_like(expected: Tensor, on_device: Tensor) -> Tensor:
    return on_device.new_empty_strided(expected.shape, expected.stride(), dtype=expected.dtype)


def _laid_out_as(expected: Tensor, made: Tensor) -> Tensor:
    made = made if made.dim() == expected.dim() else made.view(expected.shape)
    strides = expected.stride()
    return made if made.stride() == strides else made.new_empty_strided(made.shape, strides).copy_(made)
