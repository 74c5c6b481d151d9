"""The override of a composite operator, which PyTorch takes apart before autograd except in `inference_mode`."""

from torch import Tensor

from pretune.torch.eager.override import OnCall, Override
from pretune.torch.eager.registration import Registration
from pretune.torch.internals import is_plain, is_transformed, overload
from pretune.torch.sites.site import Arguments, Named, Operator


class CompositeOverride(Override):
    """What serves the call has to record its backward pass too."""

    def __init__(self, operator: Operator, device: str, on_call: OnCall) -> None:
        super().__init__(operator, device, on_call)
        self._before_autograd = Registration(self.name, f"Autograd{device.upper()}", self.call)

    def register(self, *, on: bool) -> None:
        """In this order, the operator is never left with a kernel for the device and none for autograd."""
        if on and not (self.registration.is_contested() or self._before_autograd.is_contested()):
            self._before_autograd.install()
            self.registration.install()
        elif not on:
            self.registration.remove()
            if not self.registration.installed:
                self._before_autograd.remove()
        overload(self.name)._dispatch_cache.clear()  # torch.compile remembers under which keys there are kernels
        self._use(self._before_autograd, on=on)

    def takes(self, arguments: Arguments, named: Named) -> bool:
        tensors = (each for each in arguments if isinstance(each, Tensor))
        return super().takes(arguments, named) and not is_transformed() and all(map(is_plain, tensors))
