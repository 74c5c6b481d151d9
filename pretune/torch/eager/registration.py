"""Put a Python kernel into PyTorch's dispatch table and take it out, giving way to any other library's."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from pretune.torch.internals import C, overload

_NATIVE = "torch._native.registry"  # PyTorch's own overrides in Python, from 2.13 on
_OWN_PLACES = ("ATen/Register", "torch/_native/registry.py", __file__)

_holders: dict[tuple[str, str], "Registration"] = {}  # ours that are in the table, an earlier `enable`'s too


class Registration:
    """It goes below torch.library, which would refuse another library's override of an operator that we hold."""

    def __init__(self, name: str, key: str, kernel: Callable[..., Any]) -> None:
        self._name, self._key, self._kernel = name, key, kernel
        self._library: Any = None
        self._ours: Any = None
        self.original: Callable[..., Any]  # takes the dispatch keys first

    @property
    def installed(self) -> bool:
        return self._library is not None

    def is_contested(self) -> bool:
        return is_contested(self._name, self._key)

    def install(self) -> None:
        if self.installed or self.is_contested():
            return
        if earlier := _holders.get((self._name, self._key)):
            earlier.remove()
        _holders[self._name, self._key] = self
        self.original = _original_kernel(self._name, self._key)
        self._library = C._dispatch_library("IMPL", "aten", "", __file__, 0)
        with _overriding():
            self._library.impl(self._name, self._key, self._kernel, False)

    def remove(self) -> None:
        """Under a later override ours stays, since that one may have kept it as the original to fall back on."""
        if self.installed and __file__ in _places(self._name, self._key)[0]:
            # This may run inside a call of the kernel, which the dispatcher would free under it.
            self._ours = _kernel(self._name, self._key)
            self._library.reset()
            self._library = None
            if _holders.get((self._name, self._key)) is self:
                del _holders[self._name, self._key]


def is_contested(name: str, key: str) -> bool:
    """Whether another library has overridden the operator, before us or since."""
    return not all(any(own in place for own in _OWN_PLACES) for place in _places(name, key))


def _places(name: str, key: str) -> list[str]:
    """Where each of the operator's kernels was registered, the active one first."""
    return re.findall(rf"^{key}(?: \(inactive\))?: (.*?) ::", C._dispatch_dump(f"aten::{name}"), re.M)


def _kernel(name: str, key: str) -> Callable[..., Any]:
    kernel: Callable[..., Any] = torch.library.get_kernel(overload(name), key).call_boxed
    return kernel


def _original_kernel(name: str, key: str) -> Callable[..., Any]:
    """The active one. If that is PyTorch's own override, the program can switch it off, and ATen's then takes over."""
    overrides = getattr(sys.modules.get(_NATIVE), "_aten_override_libs", {})
    if (name, key) not in overrides:
        return _kernel(name, key)
    plain, active, library = _kernel_under_native(name, key), _kernel(name, key), overrides[name, key]
    return lambda *arguments, **named: (active if overrides.get((name, key)) is library else plain)(*arguments, **named)


@cache
def _kernel_under_native(name: str, key: str) -> Callable[..., Any]:
    native = sys.modules[_NATIVE]
    native._destroy_aten_override(name, key)
    try:
        return _kernel(name, key)
    finally:
        with _overriding():
            native._register_overrides_from_graph(
                name, key, native._graphs[name, key], filter_state=native._filter_state
            )


@contextmanager
def _overriding() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield
