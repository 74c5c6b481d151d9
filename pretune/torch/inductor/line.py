"""The site of a line of Inductor's code."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

from pretune.torch.eager.registration import is_contested
from pretune.torch.internals import hidden_from_dynamo, is_plain, overload
from pretune.torch.sites.routes import Route
from pretune.torch.sites.site import Arguments, Named, Operator, Site

_CALLS_BETWEEN_LOOKS = 64


class LineSite(Site):
    """A call that is served is always routed by its own signature. A site with no plan passes most calls on without a
    look: from its first call if its sizes are fixed, and otherwise once many have found none."""

    def __init__(
        self, operator: Operator, name: str, original: Callable[..., Any], key: str, *, is_fixed: bool
    ) -> None:
        """`name` is the ATen operator's that the line calls, and `key` the device's in the dispatch table."""
        super().__init__(operator, original)
        self._name, self._key, self._counts_unseen = name, key, is_fixed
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
            if len(arguments) < len(self._positional):
                arguments += tuple([named.pop(*each) for each in self._positional[len(arguments) :]])
            return self._look(arguments, named) if self.takes(arguments, named) else original(*arguments, **named)

        return call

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
