"""The override of scaled_dot_product_attention."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from pretune.schema.bounded import Recent
from pretune.torch.attention.course import Course
from pretune.torch.attention.new_lengths import BUILD_US, NewLengths
from pretune.torch.internals import C, hidden_from_dynamo, overload
from pretune.torch.operators.attention import is_ours_to_choose, signature
from pretune.torch.override import MOST_ROUTES, Override, Owner, are_plain
from pretune.torch.registration import Registration
from pretune.torch.routes import Route


class AttentionOverride(Override):
    """The operator is a composite, which PyTorch takes apart before autograd unless `inference_mode` skips that."""

    needs_plans = False  # it also spares the builds for new lengths

    def __init__(self, name: str, device: str, owner: Owner) -> None:
        super().__init__(name, device, owner)
        self._before_autograd = Registration(name, f"Autograd{device.upper()}", self.kernel)
        self._lengths, self._runs = NewLengths(), Recent[Hashable, Route](MOST_ROUTES)
        self._missed_forwards = False  # since the latest recomputation, as it was handed back
        self._stays = False  # once a call is checkpointed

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
            self._pytorchs = partial(self._before_autograd.original, self._keys)
        overload(self.name)._dispatch_cache.clear()  # torch.compile remembers under which keys there are kernels
        self._active = on

    def watch(self) -> None:
        super().watch()
        self._missed_forwards = True

    def give_back(self, reason: str) -> None:
        if not self._stays:
            super().give_back(reason)

    @hidden_from_dynamo
    def kernel(self, *arguments: Any, **named: Any) -> Any:
        if not (self._active and are_plain(map(type, arguments)) and is_ours_to_choose()) or _is_transformed():
            return self._pytorchs(*arguments, **named)
        self._until_sample -= 1
        if self._until_sample <= 0:
            return self._sample(arguments, named)
        known = signature(*arguments, **named)
        given = (*arguments, *(None, 0.0, False)[len(arguments) - 3 :], named.get("scale"))
        route = self._hot.get(known) or self.routes.get(known) or self._add_course(known, given, named)
        route.calls += 1
        if route.on_call:
            route.on_call()
        if route.wants_check:
            route.check(arguments, named)
        course: Course = route.course
        if not known[-1] or self._may_change(course):
            course.decide(route)
        if course.way:
            route.served += course.is_plan  # first, since checkpointing ends a recomputation with an exception
            if self._on_gpu and C._cuda_getDevice() != route.index:
                with torch.cuda.device(route.index):
                    y, _ = course.way(*given)
            else:
                y, _ = course.way(*given)
            if y is not None:
                return y
            route.served -= course.is_plan
        return self._pytorchs(*arguments, **named)

    def _add_course(self, known: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Route:
        course = Course(self._lengths, given, named.get("enable_gqa", False), known[-1])
        if course.run and (shared := self._runs.get(course.run)):
            self._ledger.credit_us += BUILD_US
            return self.routes.add(known, shared)
        route = self._owner.learn(self.name, given[:6], named | {"training": known[-1]})
        route.course = course
        self._ledger.credit_us += BUILD_US * course.spares_a_build(route)
        if course.run and not route.on_call:  # a recording has every length
            self._runs.add(course.run, route)
        return self._keep_route(known, route)

    def _may_change(self, course: Course) -> bool:
        """In training. Checkpointing repeats a call in the backward pass, and needs the same dropout and the same
        saved tensors. It makes the first call under hooks on those, or else without gradients."""
        if C._current_graph_task_id() != -1:
            course.awaited, self._missed_forwards, self._stays = max(0, course.awaited - 1), False, True
            return False
        is_free = not course.awaited
        if not C.is_grad_enabled() or C._autograd._top_saved_tensors_default_hooks(False):
            course.awaited, self._stays = course.awaited + 1, True
            return is_free and not self._missed_forwards
        return is_free


def _is_transformed() -> bool:
    """By vmap, forward-mode differentiation or a dispatch mode, none of which could see into a plan."""
    return bool(C._are_functorch_transforms_active() or C._len_torch_dispatch_stack() or forward_ad._current_level >= 0)
