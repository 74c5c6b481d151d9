"""The operators that are served: an adapter for each entry of the ATen table, and for a linear layer's calls."""

from collections.abc import Sequence
from typing import Any

from pretune.schema.aten import ATEN, CallBinding, NotServed
from pretune.torch.internals import Switches, described
from pretune.torch.operators import attention, conv, cross_entropy, gemm, linear, norm, pool, resize
from pretune.torch.operators.adapter import Adapter

ADAPTERS: dict[str, Adapter] = {
    name: adapter
    for op in (conv, gemm, linear, pool, attention, norm, resize, cross_entropy)
    for name, adapter in op.ADAPTERS.items()
}


class AtenCall:
    """A call without its tensors, and the switches that it came under, so that any thread can work on it later."""

    def __init__(self, name: str, arguments: Sequence[Any], named: dict[str, Any]) -> None:
        self.name, self.switches = name, Switches(*ADAPTERS[name].switches(arguments[0].dtype))
        self.arguments = [described(each) for each in arguments]
        named = ADAPTERS[name].context(*arguments) | named
        self._named = {keyword: described(each) for keyword, each in named.items()}
        self.pointwise = self._named.pop("pointwise", None)  # what compiled code does to the result

    def posed(self) -> list[CallBinding]:
        """Raises NotServed, or another BadInput for a call that PyTorch will refuse in its own words."""
        if not self.switches.honoured:
            raise NotServed("calls under a setting that no plan honours")
        adapter = ADAPTERS[self.name]
        posed = (adapter.pose or ATEN[self.name])(self.switches.tf32, *self.arguments, **self._named)
        posed = [each._replace(problem=adapter.as_permitted(each.problem)) for each in posed]
        return [self.pointwise.fused_with(posed[0], len(self.arguments))] if self.pointwise else posed
