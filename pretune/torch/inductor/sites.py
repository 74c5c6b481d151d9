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
from pretune.torch.sites.site import Arguments, Named, Operator, Site

PREFIX, ANY_SIZE, TRAINING = "pretune__", "any_size", "training"
_WITH_OUT = ("mm", "bmm", "addmm", "baddbmm", "bias_addmm", "_scaled_mm")
_OPERATORS = ("convolution_backward", "_scaled_mm_v2", "_addmm_activation", *ATTENTION_OPERATORS)
# By a site's name, what Inductor would call there.
KERNELS = {name: f"extern_kernels.{name}" for name in ("convolution", *_WITH_OUT)} | {
    name: f"torch.ops.aten.{name}.default" for name in _OPERATORS
}
_CALLS_BETWEEN_REVIEWS = 64  # of a site that has no plan

current: "CompiledSites | None" = None


def find(kernels: Any, name: str) -> Callable[..., Any]:
    """The `__getattr__` of Inductor's `extern_kernels`. Where it raises, the code calls its own kernel."""
    kernel, _, detail = name.removeprefix(PREFIX).rpartition("__")
    if not (current and name.startswith(PREFIX) and kernel in KERNELS):
        raise AttributeError(name)
    return current.add(kernels, name, kernel, detail)


class CompiledSites:
    def __init__(
        self, operators: Mapping[str, Operator], attention: Operator, device: str, on_new_site: Callable[[], None]
    ) -> None:
        self._operators, self._attention, self._key = operators, attention, device.upper()
        self._on_new_site = on_new_site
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
        self._on_new_site()
        if kernel in ATTENTION_OPERATORS:
            call = AttentionSite(self._attention, kernel, self._key, training=detail == TRAINING).call
        else:
            called = "addmm" if kernel == "bias_addmm" else kernel
            operator = self._operators[f"{called}.out" if called in _WITH_OUT else called]
            original = overload(called) if called in _OPERATORS else getattr(kernels, called)
            call = LineSite(operator, original, self._key, is_fixed=detail != ANY_SIZE).entry()
            call = partial(_add_bias, call) if kernel == "bias_addmm" else call
        setattr(kernels, name, call)
        self._added.append((kernels, name))
        return call


def _add_bias(addmm: Callable[..., Tensor], addend: Tensor, a: Tensor, b: Tensor, **named: Any) -> Tensor:
    """max-autotune's way to pass a bias: as a matrix that repeats it."""
    is_row = addend.dim() == 2 and (len(addend) == 1 or (addend.stride(0) == 0 and len(addend) > 0))
    return addmm(addend[0] if is_row else addend, a, b, **named)


class LineSite(Site):
    """A served call is always routed by its own signature. Only one that goes to PyTorch relies on `is_fixed`, which
    says that all calls are alike, and is then passed on without a look."""

    def __init__(self, operator: Operator, original: Callable[..., Any], key: str, *, is_fixed: bool) -> None:
        super().__init__(operator, original)
        self._key, self._is_fixed = key, is_fixed
        schema = overload(operator.name)._schema.arguments
        self._positional = [(each.name, each.default_value) for each in schema if not each.kwarg_only]
        self._overrides_so_far, self._is_free = -1, False
        self._idle: Route
        self._idle_calls = 0  # that are left until the next review

    def entry(self) -> Callable[..., Any]:
        operator, original = self.operator, self.original

        @hidden_from_dynamo
        def call(*arguments: Any, **named: Any) -> Any:
            if self._idle_calls > 0:
                self._idle_calls -= 1
                self._idle.calls += operator.is_on and operator.under_override is None
                return original(*arguments, **named)
            if len(arguments) < len(self._positional):
                arguments += tuple([named.pop(*each) for each in self._positional[len(arguments) :]])
            if not self.takes(arguments, named):
                return original(*arguments, **named)
            route = self.route(arguments, named)
            may_change = route.serving or route.wants_check or route.pending or route.build_at < inf
            if self._is_fixed and not (may_change or route.on_call):
                self._idle, self._idle_calls = route, _CALLS_BETWEEN_REVIEWS
            return self.run(route, arguments, named)

        return call

    def takes(self, arguments: Arguments, named: Named) -> bool:
        if self._overrides_so_far != len(torch.library._impls):
            self._overrides_so_far = len(torch.library._impls)
            self._is_free = not is_contested(self.operator.name, self._key)
        if not (self._is_free and super().takes(arguments, named)):
            return False
        return all(is_plain(each) for each in arguments[:3] if isinstance(each, Tensor))
