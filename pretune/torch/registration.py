"""Put a Python kernel into PyTorch's dispatch table and take it out, giving way to any other library's."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import torch

from pretune.torch.internals import C, overload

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
        """Whether another library has overridden the operator, before us or since."""
        places = re.findall(rf"^{self._key}(?: \(inactive\))?: (.*?) ::", C._dispatch_dump(f"aten::{self._name}"), re.M)
        return sum("ATen/Register" not in place for place in places) > ((self._name, self._key) in _holders)

    def install(self) -> None:
        if self.installed or self.is_contested():
            return
        if earlier := _holders.get((self._name, self._key)):
            earlier.remove()
        _holders[self._name, self._key] = self
        self.original = torch.library.get_kernel(overload(self._name), self._key).call_boxed
        self._library = C._dispatch_library("IMPL", "aten", "", __file__, 0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(self._name, self._key, self._kernel, False)

    def remove(self) -> None:
        """Under a later override ours stays, since that one may have kept it as the original to fall back on."""
        if self.installed and not self.is_contested():
            # This may run inside a call of the kernel, which the dispatcher would free under it.
            self._ours = torch.library.get_kernel(overload(self._name), self._key)
            self._library.reset()
            self._library = None
            del _holders[self._name, self._key]
