"""The site of a line of Inductor's code."""

from collections.abc import Callable, Iterator
from itertools import chain, repeat, takewhile
from math import inf
from operator import length_hint
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from pretune.torch.eager.registration import is_contested
from pretune.torch.internals import hidden_from_dynamo, is_compiler_at_work, is_plain, overload, tensor_guard
from pretune.torch.sites.routes import Route, repays
from pretune.torch.sites.site import Arguments, Named, Operator, Site

_DYNAMIC_LOOKS, _CALLS_BETWEEN_LOOKS = 64, 256
_MOST_SERVED = 4


class _Served(NamedTuple):
    """A call that a site of fixed sizes has served. The site's name fixes all but its tensors and the switches."""

    tensors: int  # how many of its arguments, which come first
    has_such: Callable[..., bool]
    switches: tuple[bool, ...]
    others: Arguments
    route: Route


class LineSite(Site):
    """The line takes its function for each call from an iterator. A site with no plan rests: the iterator then gives
    the line's own function, and counts the calls with no Python run. That begins with the first call if its sizes are
    fixed, and otherwise once many have found no plan."""

    host_us = 6.0  # that serving a call adds

    def __init__(
        self, operator: Operator, name: str, original: Callable[..., Any], key: str, *, is_fixed: bool
    ) -> None:
        """`name` is the ATen operator's that the line calls, and `key` the device's in the dispatch table."""
        super().__init__(operator, original)
        self.publish: Callable[[Iterator[Any]], None] = lambda functions: None
        self._name, self._key, self._is_fixed = name, key, is_fixed
        self._served: list[_Served] = []
        schema = overload(name)._schema.arguments
        self._positional = [(each.name, each.default_value) for each in schema if not each.kwarg_only]
        self._overrides_so_far, self._is_free = -1, False
        self._looks_left: float = 0 if is_fixed else _DYNAMIC_LOOKS
        self._latest: Route | None = None
        self._resting: Iterator[Any] = iter(())
        self._left = 0  # of the rest's calls, when they were last counted

    @hidden_from_dynamo
    def call(self, *arguments: Any, **named: Any) -> Any:
        if self._served and (result := self._serve_again(arguments, named)) is not None:
            return result
        arguments = self._in_order(arguments, named)
        return self._look(arguments, named) if self.takes(arguments, named) else self.original(*arguments, **named)

    def switch(self) -> None:
        """After its operator has been switched on or off."""
        self.publish(chain(self._resting, repeat(self.call)) if self.operator.is_on else iter(()))

    def settle(self) -> None:
        """Count the calls of the rest, unless another site has."""
        before, self._left = self._left, length_hint(self._resting)
        if self._latest and not self._is_counted_elsewhere():
            self._latest.calls += max(0, before - self._left)

    def _is_counted_elsewhere(self) -> bool:
        return self.operator.under_override is not None

    def serve(self, route: Route, arguments: Arguments, named: Named) -> Any:
        result = super().serve(route, arguments, named)
        if result is not None and self._is_fixed and len(self._served) < _MOST_SERVED:
            tensors = [*takewhile(torch.is_tensor, arguments)]
            others, switches = arguments[len(tensors) :], self.operator.adapter.switches(arguments[0].dtype)
            if not any(map(torch.is_tensor, tree_leaves(others))):
                self._served.append(_Served(len(tensors), tensor_guard(*tensors), switches, others, route))
        return result

    def _serve_again(self, arguments: Arguments, named: Named) -> Any:
        """Like an earlier call, which takes the host far less time than finding the route."""
        if self.operator.is_on and self._overrides_so_far == len(torch.library._impls) and self._is_free:
            switches = self.operator.adapter.switches(arguments[0].dtype)
            for count, has_such, earlier, others, route in self._served:
                if switches == earlier and has_such(*(tensors := arguments[:count])) and not is_compiler_at_work():
                    return Site.serve(self, route, (*tensors, *others), named)
        return None

    def _in_order(self, arguments: tuple[Any, ...], named: Named) -> tuple[Any, ...]:
        """With all that are not keyword-only, which are taken out of `named`."""
        return arguments + tuple([named.pop(*each) for each in self._positional[len(arguments) :]])

    def _look(self, arguments: Arguments, named: Named) -> Any:
        route = self.route(arguments, named)
        is_ours = self._note(route) and self._may_bypass_dispatcher(arguments[:3])
        return self.run(route, arguments, named) if is_ours else self.pass_on(route, arguments, named)

    def _note(self, route: Route | None) -> bool:
        """Returns whether the route has a plan that pays, or is being recorded."""
        if route and (route.on_call or repays([route], self.host_us)):
            self._looks_left = inf
            return True
        if self._looks_left > 0:
            self._looks_left -= 1
        elif not (route and route.pending):
            self.settle()
            self._resting, self._left = repeat(self.original, _CALLS_BETWEEN_LOOKS), _CALLS_BETWEEN_LOOKS
            self._latest = route if self._is_fixed else None
            self.switch()
        return False

    def _may_bypass_dispatcher(self, arguments: Arguments) -> bool:
        if self._overrides_so_far != len(torch.library._impls):
            self._overrides_so_far = len(torch.library._impls)
            self._is_free = not is_contested(self._name, self._key)
        return self._is_free and all(is_plain(each) for each in arguments if isinstance(each, Tensor))
