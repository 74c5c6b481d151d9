"""The override of scaled_dot_product_attention."""

from collections.abc import Hashable
from typing import Any

import torch

from pretune.schema.bounded import Recent
from pretune.torch.eager.attention.dispatch import AttentionDispatch, Kernel
from pretune.torch.eager.attention.new_lengths import BUILD_US, NewLengths
from pretune.torch.eager.composite import CompositeOverride
from pretune.torch.eager.override import OnCall
from pretune.torch.internals import C, is_under_hooks
from pretune.torch.operators.attention import in_four_axes, is_ours_to_choose, signature
from pretune.torch.sites.routes import Route
from pretune.torch.sites.site import MOST_ROUTES, Arguments, Named, Operator


class AttentionOverride(CompositeOverride):
    def __init__(self, operator: Operator, device: str, on_call: OnCall) -> None:
        super().__init__(operator, device, on_call)
        self._lengths, self._runs = NewLengths(), Recent[Hashable, Route](MOST_ROUTES)
        self._missed_forwards = False  # since the latest recomputation, as it was handed back

    def watch(self) -> None:
        super().watch()
        self._missed_forwards = True
        for route in self.operator.routes.values():  # PyTorch made those passes, and has to repeat them
            route.dispatch.kernel, route.dispatch.is_plan = None, False

    def takes(self, arguments: Arguments, named: Named) -> bool:
        return super().takes(arguments, named) and is_ours_to_choose()

    def route(self, arguments: Arguments, named: Named) -> Route:
        known, routes = signature(*arguments, **named), self.operator.routes
        return routes.hot.get(known) or routes.get(known) or self._add_dispatch(known, _given(arguments, named), named)

    def run(self, route: Route, arguments: Arguments, named: Named) -> Any:
        route.count()
        self.prepare(route, arguments, named)
        dispatch: AttentionDispatch = route.dispatch
        if dispatch.visits:
            dispatch.visits.note_call(dispatch)
        if not dispatch.training or self._may_change(dispatch):
            dispatch.decide(route)
        self._charge(route, arguments, served=dispatch.is_plan)
        y = None
        if dispatch.kernel:
            route.served += dispatch.is_plan  # first, since checkpointing ends a recomputation with an exception
            y = self._run(dispatch.kernel, _given(arguments, named), route.index, training=dispatch.training)
            route.served -= dispatch.is_plan and y is None
        y = self.original(*arguments, **named) if y is None else y
        if dispatch.awaited and y.requires_grad and is_under_hooks() and C._current_graph_task_id() == -1:
            y.register_hook(dispatch.stop_awaiting)  # hooks that only offload never repeat the call
        return y

    def _run(self, kernel: Kernel, given: tuple[Any, ...], index: int, *, training: bool) -> Any:
        try:
            if index >= 0 and C._cuda_getDevice() != index:
                with torch.cuda.device(index):
                    return kernel(*given)
            return kernel(*given)
        except torch.OutOfMemoryError:
            if training:  # a recomputation could take another kernel than its first pass
                raise
            return None

    def _add_dispatch(self, known: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Route:
        dispatch = AttentionDispatch(self._lengths, given, named.get("enable_gqa", False), known[-1])
        if dispatch.visits:  # cuDNN would build a plan for each new length
            self.stake_us = BUILD_US
        if dispatch.run and (shared := self._runs.get(dispatch.run)):
            self.balance_us += BUILD_US
            return self.operator.routes.add(known, shared)
        if dispatch.is_spelled_out and given[0].dim() > 4:
            given, named = (*in_four_axes(*given[:4]), *given[4:]), named | {"extra_axes": True}
        route = self.operator.learn(self.name, given[:6], named | {"training": known[-1]})
        route.dispatch = dispatch
        self.balance_us += BUILD_US * dispatch.spares_a_build(route)
        if dispatch.run and not route.on_call:  # a recording has every length
            self._runs.add(dispatch.run, route)
        return self.operator.routes.add(known, route)

    def _may_change(self, dispatch: AttentionDispatch) -> bool:
        """In training. Checkpointing repeats a call in the backward pass, and needs the same dropout and the same
        saved tensors. It makes the first call under hooks on those, or else without gradients."""
        if C._current_graph_task_id() != -1:
            self._missed_forwards, self._must_stay = False, True
            if not is_under_hooks():
                dispatch.stop_awaiting()
            return False
        is_free = not dispatch.awaited
        if not C.is_grad_enabled() or is_under_hooks():
            dispatch.awaited, self._must_stay = dispatch.awaited + 1, True
            return is_free and not self._missed_forwards
        return is_free


def _given(arguments: Arguments, named: Named) -> tuple[Any, ...]:
    """As a kernel takes them."""
    return *arguments, *(None, 0.0, False)[len(arguments) - 3 :], named.get("scale")
