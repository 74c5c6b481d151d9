"""The site of a line of Inductor's code."""

from collections.abc import Callable
from itertools import takewhile
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from pretune.torch.eager.registration import is_contested
from pretune.torch.internals import hidden_from_dynamo, is_compiler_at_work, is_plain, overload, tensor_guard
from pretune.torch.sites.routes import Route
from pretune.torch.sites.site import Arguments, Named, Operator, Site

_CALLS_BETWEEN_LOOKS = 64
_MOST_SERVED = 4


class _Served(NamedTuple):
    """A call that a site of fixed sizes has served. The site's name fixes all but its tensors and the switches."""

    tensors: int  # how many of its arguments, which come first
    has_such: Callable[..., bool]
    switches: tuple[bool, ...]
    others: Arguments
    route: Route


class LineSite(Site):
    """A site with no plan passes most calls on without a look: from its first call if its sizes are fixed, and
    otherwise once many have found none."""

    def __init__(
        self, operator: Operator, name: str, original: Callable[..., Any], key: str, *, is_fixed: bool
    ) -> None:
        """`name` is the ATen operator's that the line calls, and `key` the device's in the dispatch table."""
        super().__init__(operator, original)
        self._name, self._key, self._counts_unseen, self._is_fixed = name, key, is_fixed, is_fixed
        self._served: list[_Served] = []
        schema = overload(name)._schema.arguments
        self._positional = [(each.name, each.default_value) for each in schema if not each.kwarg_only]
        self._overrides_so_far, self._is_free = -1, False
        self._looks_left: float = 0 if is_fixed else _CALLS_BETWEEN_LOOKS
        self._latest: Route | None = None
        self._unseen_left = 0

    def entry(self) -> Callable[..., Any]:
        operator, original = self.operator, self.original

        @hidden_from_dynamo
        def call(*arguments: Any, **named: Any) -> Any:
            if self._unseen_left > 0:
                self._unseen_left -= 1
                if self._latest and operator.is_on and operator.under_override is None:
                    self._latest.calls += 1
                return original(*arguments, **named)
            if self._served and (result := self._serve_again(arguments, named)) is not None:
                return result
            arguments = self._in_order(arguments, named)
            return self._look(arguments, named) if self.takes(arguments, named) else original(*arguments, **named)

        return call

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
        if self._note(route) and not self._may_bypass_dispatcher(arguments[:3]):
            return self.original(*arguments, **named)
        return self.run(route, arguments, named)

    def _note(self, route: Route | None) -> bool:
        """Returns whether the route has a plan, or is being recorded."""
        if route and (route.serving or route.wants_check or route.build_at < inf or route.on_call):
            self._looks_left = inf
            return True
        if self._looks_left > 0:
            self._looks_left -= 1
        elif not (route and route.pending):
            self._latest, self._unseen_left = route if self._counts_unseen else None, _CALLS_BETWEEN_LOOKS
        return False

    def _may_bypass_dispatcher(self, arguments: Arguments) -> bool:
        if self._overrides_so_far != len(torch.library._impls):
            self._overrides_so_far = len(torch.library._impls)
            self._is_free = not is_contested(self._name, self._key)
        return self._is_free and all(is_plain(each) for each in arguments if isinstance(each, Tensor))
