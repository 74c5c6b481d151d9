"""A site is one place that calls an ATen operator: a layer, a line of compiled code, or the operator's override.

Finding a call's plan, launching it, counting the call and falling back to PyTorch are written here, for all of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pretune.schema.aten.fused import Pointwise
from pretune.schema.bounded import Recent
from pretune.torch.internals import C, hidden_from_dynamo, is_compiler_at_work
from pretune.torch.operators import ADAPTERS
from pretune.torch.operators.adapter import PyTorchKernel
from pretune.torch.sites.router import Router
from pretune.torch.sites.routes import Route

MOST_ROUTES = 4096
# A subclass may redefine `shape`, or anything else that a signature reads.
are_plain = {torch.Tensor, torch.nn.Parameter, list, tuple, int, bool, float, type(None), torch.dtype}.issuperset

Arguments = Sequence[Any]
Named = dict[str, Any]


class Operator:
    """The routes of one ATen operator. All its sites share them, so a signature is looked up and built once."""

    def __init__(
        self,
        name: str,
        router: Router,
        learn: Callable[[str, Arguments, Named], Route],
        retire: Callable[[Route], None],
    ) -> None:
        self.name, self.adapter, self.router, self.learn = name, ADAPTERS[name], router, learn
        self.routes = Recent[Any, Route](MOST_ROUTES, retire)
        self.is_on = False
        # PyTorch's own kernel while the override is serving, which then counts the calls that other sites pass on.
        self.under_override: PyTorchKernel | None = None
        self.counter = self  # the operator whose override that would be

    def route(self, arguments: Arguments, named: Named, pointwise: Pointwise | None = None) -> Route:
        """With `pointwise`, that of the call and the kernel after it together."""
        signature, routes = self.adapter.signature(*arguments, **named), self.routes
        if pointwise:
            signature, named = (signature, pointwise), named | {"pointwise": pointwise}
        known = routes.hot.get(signature) or routes.get(signature)
        return known or routes.add(signature, self.learn(self.name, arguments, named))


class Site:
    def __init__(self, operator: Operator, original: PyTorchKernel) -> None:
        """`original` makes the call in PyTorch. No site records gradients, so call it where PyTorch would not."""
        self.operator, self.original = operator, original
        self._serve = operator.adapter.serve

    @hidden_from_dynamo
    def call(self, *arguments: Any, **named: Any) -> Any:
        """Takes the operator's arguments, all that are not keyword-only in their order."""
        if not self.takes(arguments, named):
            return self.original(*arguments, **named)
        return self.run(self.route(arguments, named), arguments, named)

    def takes(self, arguments: Arguments, named: Named) -> bool:
        is_on = self.operator.is_on and not is_compiler_at_work()
        return is_on and are_plain(map(type, arguments)) and (not named or are_plain(map(type, named.values())))

    def route(self, arguments: Arguments, named: Named) -> Route:
        return self.operator.route(arguments, named)

    def run(self, route: Route, arguments: Arguments, named: Named) -> Any:
        result = self.serve(route, arguments, named)
        return self.pass_on(route, arguments, named) if result is None else result

    def pass_on(self, route: Route, arguments: Arguments, named: Named) -> Any:
        if self.operator.counter.under_override is None:
            route.count()
        return self.original(*arguments, **named)

    def prepare(self, route: Route, arguments: Arguments, named: Named) -> bool:
        """Build and check the route's plans if that is due, and tell whether it is serving."""
        if route.calls >= route.build_at:
            self.operator.router.build(route)
        if route.wants_check:
            route.check(arguments, named)
        return route.serving

    def serve(self, route: Route, arguments: Arguments, named: Named) -> Any:
        """Launch the route's plan and count the call, or else do neither and give None."""
        if not (route.serving or self.prepare(route, arguments, named)):
            return None
        pytorchs = self.operator.under_override or self.original
        if route.index >= 0 and C._cuda_getDevice() != route.index:
            with torch.cuda.device(route.index):
                result = self._serve(route.bound, pytorchs, arguments, named)
        else:
            result = self._serve(route.bound, pytorchs, arguments, named)
        if result is not None:
            route.count()
            route.served += 1
        return result
