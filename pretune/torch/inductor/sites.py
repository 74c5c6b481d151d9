"""The sites that Inductor's code calls. Each is made at its first call, from its name."""

from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from pretune.torch.eager.registration import is_contested
from pretune.torch.inductor.attention import ATTENTION_OPERATORS, AttentionSite
from pretune.torch.internals import hidden_from_dynamo, is_plain, overload
from pretune.torch.sites.routes import Route
from pretune.torch.sites.site import Arguments, Operator, Site

PREFIX = "pretune__"  # of a site's name, which goes on with its kernel's name, "__", and a detail
FIXED, DYNAMIC, TRAINING, INFERENCE = "fixed", "dynamic", "training", "inference"  # how a detail begins
_WITH_OUT = ("mm", "bmm", "addmm", "baddbmm", "bias_addmm", "_scaled_mm")
_OPERATORS = ("convolution_backward", "_scaled_mm_v2", "_addmm_activation", *ATTENTION_OPERATORS)
# By a site's name, what Inductor would call there.
KERNELS = {name: f"extern_kernels.{name}" for name in ("convolution", *_WITH_OUT)} | {
    name: f"torch.ops.aten.{name}.default" for name in _OPERATORS
}
_CALLS_BETWEEN_REVIEWS = 64  # of a site that has no plan

current: "CompiledSites | None" = None


def operator_of(kernel: str) -> str:
    return f"{kernel.removeprefix('bias_')}.out" if kernel in _WITH_OUT else kernel


def find(kernels: Any, name: str) -> Callable[..., Any]:
    """The `__getattr__` of Inductor's `extern_kernels`. Where it raises, the code calls its own kernel."""
    kernel, _, detail = name.removeprefix(PREFIX).rpartition("__")
    if not (current and name.startswith(PREFIX) and kernel in KERNELS):
        raise AttributeError(name)
    return current.add(kernels, name, kernel, detail)


class CompiledSites:
    def __init__(self, operators: Mapping[str, Operator], attention: Operator, device: str) -> None:
        self._operators, self._attention, self._key = operators, attention, device.upper()
        self._added: list[tuple[Any, str]] = []

    @property
    def were_called(self) -> bool:
        return bool(self._added)

    def install(self) -> None:
        global current
        current = self

    def remove(self) -> None:
        global current
        current = None if current is self else current
        for kernels, name in self._added:
            vars(kernels).pop(name, None)

    def add(self, kernels: Any, name: str, kernel: str, detail: str) -> Callable[..., Any]:
        if kernel in ATTENTION_OPERATORS:
            call = AttentionSite(self._attention, kernel, self._key, training=detail == TRAINING).call
        else:
            operator = self._operators[operator_of(kernel)]
            original = overload(kernel) if kernel in _OPERATORS else getattr(kernels, kernel.removeprefix("bias_"))
            call = LineSite(operator, original, self._key, is_fixed=detail.startswith(FIXED)).entry()
            call = partial(_add_bias, call) if kernel == "bias_addmm" else call
        setattr(kernels, name, call)
        self._added.append((kernels, name))
        return call


def _add_bias(addmm: Callable[..., Tensor], addend: Tensor, a: Tensor, b: Tensor, **named: Any) -> Tensor:
    """max-autotune's way to pass a bias: as a matrix that repeats it."""
    is_row = addend.dim() == 2 and (len(addend) == 1 or (addend.stride(0) == 0 and len(addend) > 0))
    return addmm(addend[0] if is_row else addend, a, b, **named)


class LineSite(Site):
    """A call that is served is always routed by its own signature. A site with no plan passes most calls on without a
    look: from its first call if its sizes are fixed, and otherwise once many have found none."""

    def __init__(self, operator: Operator, original: Callable[..., Any], key: str, *, is_fixed: bool) -> None:
        super().__init__(operator, original)
        self._key, self._is_fixed = key, is_fixed
        schema = overload(operator.name)._schema.arguments
        self._positional = [(each.name, each.default_value) for each in schema if not each.kwarg_only]
        self._overrides_so_far, self._is_free = -1, False
        self._looks_left: float = 0 if is_fixed else _CALLS_BETWEEN_REVIEWS
        self._idle: Route
        self._idle_calls = 0  # that are left until the next review

    def entry(self) -> Callable[..., Any]:
        operator, original, is_fixed = self.operator, self.original, self._is_fixed

        @hidden_from_dynamo
        def call(*arguments: Any, **named: Any) -> Any:
            if self._idle_calls > 0:
                self._idle_calls -= 1
                self._idle.calls += is_fixed and operator.is_on and operator.under_override is None
                return original(*arguments, **named)
            if len(arguments) < len(self._positional):
                arguments += tuple([named.pop(*each) for each in self._positional[len(arguments) :]])
            if not self.takes(arguments, named):
                return original(*arguments, **named)
            route = self.route(arguments, named)
            if route.serving or route.wants_check or route.build_at < inf or route.on_call:
                self._looks_left = inf
                if not self._may_bypass_dispatcher(arguments):
                    return original(*arguments, **named)
            elif self._looks_left > 0:
                self._looks_left -= 1
            elif not route.pending:
                self._idle, self._idle_calls = route, _CALLS_BETWEEN_REVIEWS
            return self.run(route, arguments, named)

        return call

    def _may_bypass_dispatcher(self, arguments: Arguments) -> bool:
        if self._overrides_so_far != len(torch.library._impls):
            self._overrides_so_far = len(torch.library._impls)
            self._is_free = not is_contested(self.operator.name, self._key)
        return self._is_free and all(is_plain(each) for each in arguments[:3] if isinstance(each, Tensor))
