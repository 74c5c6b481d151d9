"""The backward pass of a layer that is served."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from pretune.torch.eager.layers.calls import Aten, LayerCall
from pretune.torch.eager.layers.matching import Matcher, matcher
from pretune.torch.internals import C, is_plain, is_transformed
from pretune.torch.sites.routes import Route
from pretune.torch.sites.site import Arguments, Site

_engine = torch.autograd.Variable._execution_engine


class Backward:
    """Nearly every pass is like the first, and then takes the same routes without a lookup."""

    def __init__(self, call: LayerCall, sites: Mapping[str, Site], places: Sequence[int], *, is_cast: bool) -> None:
        """`places` are those of the tensors among the layer's arguments."""
        self.call, self._sites, self._places, self._is_cast = call, sites, places, is_cast
        self._operator = sites[call.operators[0]].operator
        self.declined: set[str] = set()  # fused operators that are not to be tried
        self._first: tuple[Matcher, Any, Aten] | None = None

    def gradients(self, context: Any, grad: Tensor) -> Sequence[Tensor | None]:
        wanted, saved = context.needs_input_grad[1:], context.saved_tensors
        if is_dynamo_compiling() or type(grad) is not Tensor:
            return self.call.backward(self._pytorchs, wanted, grad, *saved)
        if not _engine.is_checkpoint_valid():  # only some inputs' gradients were asked for
            nodes = dict(zip(self._places, context.next_functions, strict=True))
            wanted = [each and _is_needed(nodes[place][0]) for place, each in enumerate(wanted)]
        operator, first, in_mode = self._operator, self._first, C._is_torch_function_mode_enabled()
        state = wanted, operator.adapter.switches(grad.dtype), operator.is_on, in_mode, forward_ad._current_level
        if first and first[1] == state and first[0]((grad, *saved)):
            return self.call.backward(first[2], wanted, grad, *saved)
        is_usual = operator.is_on and not (in_mode or is_transformed() or C.is_grad_enabled()) and is_plain(grad)
        if is_usual and C._is_any_autocast_enabled():  # which would cast PyTorch's products
            is_usual = self._is_cast or not self.call.is_separable
        if not is_usual:
            return self.call.backward(self._pytorchs, wanted, grad, *saved)
        calls = {name: self._pytorchs(name) for name in self.declined}

        def learn(name: str, *given: Any) -> Any:
            calls[name] = partial(_run, self._sites[name], self._sites[name].route(given, {}))
            return calls[name](*given)

        found = self.call.backward(lambda name: calls.get(name) or partial(learn, name), wanted, grad, *saved)
        self._first = first or (matcher((grad, *saved)), state, lambda name: calls.get(name) or self._sites[name].call)
        return found

    def _pytorchs(self, name: str) -> Callable[..., Any]:
        return self._sites[name].original


def _run(site: Site, route: Route, *arguments: Any) -> Any:
    return site.run(route, arguments, {})


def _is_needed(node: Any) -> bool:
    try:
        return bool(C._will_engine_execute_node(node))
    except RuntimeError:  # it refuses to say so of a leaf whose gradient is to be returned
        return True


class _Served(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, made: tuple[Backward, Callable[..., Tensor], Any, Arguments], *inputs: Any) -> Any:
        """With no results, PyTorch's function makes the forward pass."""
        backward, function, results, arguments = made
        context.of_layer = backward
        context.set_materialize_grads(False)
        context.save_for_backward(*backward.call.saved(arguments, results))
        if results is None:
            return function(*arguments).detach()
        return results[0] if type(results) is tuple else results

    @staticmethod
    def backward(context: Any, grad: Tensor | None) -> Any:
        backward = context.of_layer
        return None, *([None] * backward.call.inputs if grad is None else backward.gradients(context, grad))


_Served._backward_cls.apply = _Served.backward  # past a wrapper that only finds it
record = super(torch.autograd.Function, _Served).apply  # past the checks for transforms, under which no plan runs
