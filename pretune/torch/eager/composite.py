"""The override of a composite operator, which PyTorch takes apart before autograd except in `inference_mode`."""

from functools import partial
from typing import Any

from torch import Tensor

from pretune.torch.eager.override import Override, Owner
from pretune.torch.eager.registration import Registration
from pretune.torch.internals import hidden_from_dynamo, is_plain, is_transformed, overload


class CompositeOverride(Override):
    """What serves the call has to record its backward pass too."""

    def __init__(self, name: str, device: str, owner: Owner) -> None:
        super().__init__(name, device, owner)
        self._before_autograd = Registration(name, f"Autograd{device.upper()}", self.kernel)

    def switch(self, *, on: bool) -> None:
        """In this order, the operator is never left with a kernel for the device and none for autograd."""
        if on and not (self.registration.is_contested() or self._before_autograd.is_contested()):
            self._before_autograd.install()
            self.registration.install()
        elif not on:
            self.registration.remove()
            if not self.registration.installed:
                self._before_autograd.remove()
        if self._before_autograd.installed:
            self._original_kernel = partial(self._before_autograd.original, self._keys)
        overload(self.name)._dispatch_cache.clear()  # torch.compile remembers under which keys there are kernels
        self._active = on

    @hidden_from_dynamo
    def kernel(self, *arguments: Any, **named: Any) -> Any:
        if is_transformed() or not all(is_plain(each) for each in arguments if isinstance(each, Tensor)):
            return self._original_kernel(*arguments, **named)
        return super().kernel(*arguments, **named)
