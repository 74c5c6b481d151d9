"""The gates between the layers of torch.nn and the functions that they call.

A layer's file calls `F.linear` or the like, and there `F` is replaced by a module of gates. No class and no instance
changes, so all that a layer does before that call is still PyTorch's own code, and no copy or pickle holds ours.
"""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter, functional

from pretune.schema.aten import NotServed
from pretune.schema.errors import BadInput
from pretune.torch.eager.layers import casts
from pretune.torch.eager.layers.calls import GATED, LayerCall
from pretune.torch.eager.layers.layer import Layer
from pretune.torch.eager.registration import is_contested
from pretune.torch.internals import (
    C,
    conv_switches,
    gemm_switches,
    hidden_from_dynamo,
    is_plain,
    is_transformed,
    overload,
    scripted_as,
)
from pretune.torch.operators.adapter import plain_switches
from pretune.torch.sites.site import MOST_ROUTES, Arguments, Operator, Site, are_plain

_CALLS = {name: call for gated in GATED.values() for name, call in gated.items()}
_KINDS: dict[str, Any] = {name: getattr(call, "func", call) for name, call in _CALLS.items()}
_MODULES = [getattr(torch.nn.modules, name) for name in GATED]
_PYTORCHS = {name: getattr(functional, name) for name in _CALLS}
_SWITCHES = {"linear": gemm_switches} | dict.fromkeys(GATED["conv"], conv_switches)
_USUAL_KEYS = C.DispatchKeySet(C.DispatchKey.BackendSelect).add(C.DispatchKey.ADInplaceOrView)

_layers: dict[str, dict[torch.Size, tuple[Layer, ...]]] = {name: {} for name in _CALLS}  # by the input's shape
# By a weight's identity, the layer of its latest call that was not served. Until that is next reviewed, it is taken to
# match any call of that weight with its outline, since a full match costs as much as a tenth of PyTorch's call.
_latest: dict[str, dict[int, Layer]] = {name: {} for name in _CALLS}
# A gate that has looked at this many calls with none served and none new passes the next ones on unseen, and uncounted.
LOOKED_AT, _IDLE_CYCLE = 512, 8192
_idle_calls = {name: [0] for name in _CALLS}
_open: "Gates | None" = None
_overrides = torch.library._impls


def _autocast_dtype(device: str) -> torch.dtype | None:
    return C.get_autocast_dtype(device) if C.is_autocast_enabled(device) else None


def _gate(name: str) -> Callable[..., Any]:
    layers, latest, idle, pytorchs = _layers[name], _latest[name], _idle_calls[name], _PYTORCHS[name]
    in_mode, is_grad_enabled = C._is_torch_function_mode_enabled, C.is_grad_enabled
    functions, switches = vars(functional), _SWITCHES.get(name, plain_switches)

    @hidden_from_dynamo
    def gate(*arguments: Any, **named: Any) -> Any:
        """It is all one function, since between two kernels each further one costs a microsecond or so."""
        if is_dynamo_compiling() or not (gates := _open):
            return getattr(functional, name)(*arguments, **named)
        idle[0] = calls = (idle[0] + gates.idle_step) % _IDLE_CYCLE
        function = functions[name]
        is_seen = calls < LOOKED_AT and len(arguments) > 1  # a layer gives its input and weight in order
        if is_seen and type(x := arguments[0]) is Tensor and not (in_mode() or x.is_nested):
            layer, shape = latest.get(id(arguments[1])), x.shape
            if layer and layer.passed < layer.review_at and layer.outline == (shape, is_grad_enabled()):
                layer.passed += 1
                return function(*arguments, **named) if named else function(*arguments)
            given = (*arguments, *named.values()) if named else arguments
            for layer in layers.get(shape, ()):
                if layer.matches(given):
                    break
            else:
                layer = None
            if layer and layer.passed < layer.review_at:
                layer.passed += 1
                if type(arguments[1]) is Parameter:
                    latest[id(arguments[1])] = layer
            elif function is pytorchs and forward_ad._current_level < 0:
                narrow = _autocast_dtype(gates.device) if C._is_any_autocast_enabled() else None
                state = narrow, switches(narrow or x.dtype), len(_overrides)
                if (layer and layer.state == state) or (layer := gates.layer(name, given, state)):
                    if (y := layer.run(function, given)) is not None:
                        idle[0] = 0
                        return y
                    layer.passed += 1
        return function(*arguments, **named) if named else function(*arguments)

    return scripted_as(gate, _PYTORCHS[name])


_GATED_FUNCTIONAL = ModuleType(f"{__name__}.functional")
vars(_GATED_FUNCTIONAL).update({name: _gate(name) for name in _CALLS}, __getattr__=partial(getattr, functional))


class Gates:
    def __init__(
        self, operators: Mapping[str, Operator], device: str, on_new_layer: Callable[[], None], *, hands_back: bool
    ) -> None:
        self.idle_step = int(hands_back)
        self.device, self._on_new_layer = device, on_new_layer
        self._sites = {
            name: Site(it, it.adapter.pytorchs or getattr(torch, name, None) or overload(name))
            for name, it in operators.items()
        }
        self._all: deque[tuple[str, torch.Size, Layer]] = deque()  # the oldest first
        self._is_free = lru_cache(256)(self._is_free_now)
        for name, layers in _layers.items():
            layers.clear()
            _latest[name].clear()
            _idle_calls[name][0] = 0

    def install(self) -> None:
        for module in _MODULES:
            module.F = _GATED_FUNCTIONAL if module.F is functional else module.F
        if torch.clear_autocast_cache is C.clear_autocast_cache:
            torch.clear_autocast_cache = casts.clear_autocast_cache

    def remove(self) -> None:
        for module in _MODULES:
            module.F = functional if module.F is _GATED_FUNCTIONAL else module.F
        if torch.clear_autocast_cache is casts.clear_autocast_cache:
            torch.clear_autocast_cache = C.clear_autocast_cache
        casts.forget()

    def switch(self, *, on: bool) -> None:
        """They stay in place, or compiled code would be compiled again."""
        global _open
        _open = self if on else None

    def settle(self) -> None:
        for _, _, layer in list(self._all):
            layer.settle()

    def layer(self, name: str, arguments: Arguments, state: tuple[Any, ...]) -> Layer | None:
        """It matches later calls only under the modes of this one."""
        if is_transformed() or C._is_tracing():
            return None
        layers, shape = _layers[name], arguments[0].shape
        known = layers.get(shape, ())
        layer = next((each for each in known if each.state == state and each.matches(arguments)), None)
        if layer is None:
            tensors = [each for each in arguments if isinstance(each, Tensor)]
            if not (are_plain(map(type, arguments)) and all(map(is_plain, tensors))):
                return None
            layer = Layer(arguments, state, _KINDS[name].varying)
            if not layer.matches(arguments):  # as with one tensor in two places
                return None
            if all(each.device.type == self.device for each in tensors) and _is_dispatched_as_usual(layer.trains):
                with suppress(BadInput, RuntimeError, TypeError, ValueError):  # PyTorch has its own words for those
                    layer.bind(partial(self._call, name), self._sites, arguments, self._cast_to(name, state[0]))
                self._on_new_layer()
            self._all.append((name, shape, layer))
            _idle_calls[name][0] = 0
        layers[shape] = (layer, *(each for each in known if each is not layer))
        if len(self._all) > MOST_ROUTES:
            self._forget(*self._all.popleft())
        return layer

    def _cast_to(self, name: str, narrow: torch.dtype | None) -> torch.dtype | None:
        policy = _KINDS[name].autocast
        if narrow is None or policy == "narrow":
            return narrow
        if not C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{self.device.upper()}"):
            return None
        if policy is None:
            raise NotServed("calls that autocast casts in an unknown way")
        return torch.float32

    def _call(self, name: str, *arguments: Any) -> LayerCall:
        call = _CALLS[name](*arguments)
        if not self._is_free(name, call.operators, len(_overrides)):
            raise NotServed("calls that another library has overridden")
        return call

    def _is_free_now(self, name: str, operators: tuple[str, ...], _overrides_so_far: int) -> bool:
        function, key = _PYTORCHS[name], self.device.upper()
        if (function.__module__ or "").partition(".")[0] != "torch" or hasattr(function, "__wrapped__"):
            return False
        names = (name, f"{name}.input", *operators)
        return not any(is_contested(each, level + key) for each in names for level in ("", "Autograd"))

    def _forget(self, name: str, shape: torch.Size, layer: Layer) -> None:
        layer.settle()
        if others := tuple(each for each in _layers[name].pop(shape, ()) if each is not layer):
            _layers[name][shape] = others


def _is_dispatched_as_usual(trains: bool) -> bool:
    """Whether this thread adds no step to PyTorch's dispatch, and leaves none out that the call needs."""
    is_below_autograd = C._dispatch_tls_is_dispatch_key_excluded(C.DispatchKey.AutogradOther)
    return not ((C._dispatch_tls_local_include_set() - _USUAL_KEYS).raw_repr() or (trains and is_below_autograd))
