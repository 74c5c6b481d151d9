"""The sites that Inductor's code calls. Each is made at its first call, from its name."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from pretune.torch.inductor.attention import ATTENTION_OPERATORS, AttentionSite
from pretune.torch.inductor.folding import Folder
from pretune.torch.inductor.fused import FusedSite
from pretune.torch.inductor.line import LineSite
from pretune.torch.internals import hidden_from_dynamo, overload
from pretune.torch.operators import pool
from pretune.torch.operators.resize import GATHERED, pytorchs_gradient
from pretune.torch.sites.site import Operator, Site

PREFIX = "pretune__"  # of a site's name, which goes on with its kernel's name, "__", and a detail
FIXED, TRAINING, FUSED = "fixed", "training", "fused"  # how a detail may begin, and end
FOLDER = f"{PREFIX}folder__"  # and of the name of a site that folds several lines' batch norms
_WITH_OUT = ("mm", "bmm", "addmm", "baddbmm", "bias_addmm", "_scaled_mm")
_OPERATORS = ("convolution_backward", "_scaled_mm_v2", "_addmm_activation", *pool.ADAPTERS, *ATTENTION_OPERATORS)
# By a site's name, what Inductor would call there.
KERNELS = {name: f"extern_kernels.{name}" for name in ("convolution", *_WITH_OUT)} | {
    name: f"torch.ops.aten.{name}.default" for name in _OPERATORS
}
FUSABLE = ("extern_kernels.convolution", "extern_kernels.mm", "extern_kernels.addmm")

current: "CompiledSites | None" = None


def operator_of(kernel: str) -> str:
    return f"{kernel.removeprefix('bias_')}.out" if kernel in _WITH_OUT else kernel


def find(kernels: Any, name: str) -> Any:
    """The `__getattr__` of Inductor's `extern_kernels`. Where it raises, the code calls its own kernel."""
    if current and name.startswith(FOLDER):
        return current.keep(kernels, name, Folder())
    kernel, _, detail = name.removeprefix(PREFIX).rpartition("__")
    if not (current and name.startswith(PREFIX) and kernel in KERNELS):
        raise AttributeError(name)
    return current.add(kernels, name, kernel, detail)


class CompiledSites:
    def __init__(self, operators: Mapping[str, Operator], attention: Operator, device: str) -> None:
        self._operators, self._attention, self._key = operators, attention, device.upper()
        self.device, self.gathering = device, Site(operators[GATHERED], pytorchs_gradient)
        self._added: set[tuple[Any, str]] = set()
        self._sites: list[LineSite] = []

    @property
    def were_called(self) -> bool:
        return bool(self._added)

    def install(self) -> None:
        global current
        current = self

    def remove(self) -> None:
        global current
        current = None if current is self else current
        for kernels, name in list(self._added):
            vars(kernels).pop(name, None)

    def switch(self) -> None:
        for site in list(self._sites):
            site.switch()

    def settle(self) -> None:
        for site in list(self._sites):
            site.settle()

    def add(self, kernels: Any, name: str, kernel: str, detail: str) -> Any:
        called, (sizes, *_, use) = operator_of(kernel), detail.split("_")
        if kernel in ATTENTION_OPERATORS:
            site: LineSite = AttentionSite(self._attention, called, self._key, sizes == FIXED, use == TRAINING)
        elif use == FUSED:
            site = FusedSite(self._operators[called], called, self._key, is_fixed=sizes == FIXED)
        else:
            original = overload(kernel) if kernel in _OPERATORS else getattr(kernels, kernel)
            kind = _BiasSite if kernel == "bias_addmm" else LineSite
            site = kind(self._operators[called], called, original, self._key, is_fixed=sizes == FIXED)
        site.publish = partial(self.keep, kernels, name)
        self._sites.append(site)
        site.switch()
        return vars(kernels)[name]

    def keep(self, kernels: Any, name: str, site: Any) -> Any:
        setattr(kernels, name, site)
        self._added.add((kernels, name))
        return site


class _BiasSite(LineSite):
    """max-autotune's way to pass a bias: as a matrix that repeats it."""

    @hidden_from_dynamo
    def call(self, addend: Tensor, *factors: Tensor, **named: Any) -> Any:
        is_row = addend.dim() == 2 and (len(addend) == 1 or (addend.stride(0) == 0 and len(addend) > 0))
        return super().call(addend[0] if is_row else addend, *factors, **named)
