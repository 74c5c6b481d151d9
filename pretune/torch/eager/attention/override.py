"""The override of scaled_dot_product_attention."""

from collections.abc import Hashable
from typing import Any

import torch

from pretune.schema.bounded import Recent
from pretune.torch.eager.attention.dispatch import AttentionDispatch, Kernel
from pretune.torch.eager.attention.new_lengths import BUILD_US, NewLengths
from pretune.torch.eager.composite import CompositeOverride
from pretune.torch.eager.override import MOST_ROUTES, Owner, are_plain
from pretune.torch.eager.routes import Route
from pretune.torch.internals import C, hidden_from_dynamo, is_plain, is_transformed, is_under_hooks
from pretune.torch.operators.attention import is_ours_to_choose, signature


class AttentionOverride(CompositeOverride):
    needs_plans = False  # it also spares the builds for new lengths

    def __init__(self, name: str, device: str, owner: Owner) -> None:
        super().__init__(name, device, owner)
        self._lengths, self._runs = NewLengths(), Recent[Hashable, Route](MOST_ROUTES)
        self._missed_forwards = False  # since the latest recomputation, as it was handed back
        self._stays = False  # once a call is checkpointed

    def watch(self) -> None:
        super().watch()
        self._missed_forwards = True

    def give_back(self, reason: str) -> None:
        if not self._stays:
            super().give_back(reason)

    @hidden_from_dynamo
    def kernel(self, *arguments: Any, **named: Any) -> Any:
        if not (self._active and are_plain(map(type, arguments)) and is_ours_to_choose()) or is_transformed():
            return self._original_kernel(*arguments, **named)
        if not all(each is None or is_plain(each) for each in arguments[:4]):
            return self._original_kernel(*arguments, **named)
        self._until_sample -= 1
        if self._until_sample <= 0:
            return self._sample(arguments, named)
        known = signature(*arguments, **named)
        given = (*arguments, *(None, 0.0, False)[len(arguments) - 3 :], named.get("scale"))
        route = self._hot.get(known) or self.routes.get(known) or self._add_dispatch(known, given, named)
        route.calls += 1
        if route.on_call:
            route.on_call()
        if route.wants_check:
            route.check(arguments, named)
        dispatch: AttentionDispatch = route.dispatch
        if dispatch.visits:
            dispatch.visits.note_call(dispatch)
        if not known[-1] or self._may_change(dispatch):
            dispatch.decide(route)
        y = None
        if dispatch.kernel:
            route.served += dispatch.is_plan  # first, since checkpointing ends a recomputation with an exception
            y = self._run(dispatch.kernel, given, route.index, training=known[-1])
            route.served -= dispatch.is_plan and y is None
        y = self._original_kernel(*arguments, **named) if y is None else y
        if dispatch.awaited and y.requires_grad and is_under_hooks() and C._current_graph_task_id() == -1:
            y.register_hook(dispatch.stop_awaiting)  # hooks that only offload never repeat the call
        return y

    def _run(self, kernel: Kernel, given: tuple[Any, ...], index: int, *, training: bool) -> Any:
        try:
            if self._on_gpu and C._cuda_getDevice() != index:
                with torch.cuda.device(index):
                    return kernel(*given)
            return kernel(*given)
        except torch.OutOfMemoryError:
            if training:  # a recomputation could take another kernel than its first pass
                raise
            return None

    def _add_dispatch(self, known: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Route:
        dispatch = AttentionDispatch(self._lengths, given, named.get("enable_gqa", False), known[-1])
        if dispatch.run and (shared := self._runs.get(dispatch.run)):
            self._ledger.credit_us += BUILD_US
            return self.routes.add(known, shared)
        route = self._owner.learn(self.name, given[:6], named | {"training": known[-1]})
        route.dispatch = dispatch
        self._ledger.credit_us += BUILD_US * dispatch.spares_a_build(route)
        if dispatch.run and not route.on_call:  # a recording has every length
            self._runs.add(dispatch.run, route)
        return self._keep_route(known, route)

    def _may_change(self, dispatch: AttentionDispatch) -> bool:
        """In training. Checkpointing repeats a call in the backward pass, and needs the same dropout and the same
        saved tensors. It makes the first call under hooks on those, or else without gradients."""
        if C._current_graph_task_id() != -1:
            self._missed_forwards, self._stays = False, True
            if not is_under_hooks():
                dispatch.stop_awaiting()
            return False
        is_free = not dispatch.awaited
        if not C.is_grad_enabled() or is_under_hooks():
            dispatch.awaited, self._stays = dispatch.awaited + 1, True
            return is_free and not self._missed_forwards
        return is_free
