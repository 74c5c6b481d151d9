"""The site of a call and the pointwise kernel after it."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, prod
from typing import Any

from torch import Tensor

from pretune.runtime import fold_norm
from pretune.runtime.choice import Choice
from pretune.schema.aten.fused import Pointwise
from pretune.schema.bounded import Recent
from pretune.schema.errors import PlanError
from pretune.torch.binding import OUT_OF_MEMORY, BoundProblem, address_of
from pretune.torch.inductor.line import LineSite
from pretune.torch.internals import DTYPES, hidden_from_dynamo
from pretune.torch.sites.routes import Route
from pretune.torch.sites.site import MOST_ROUTES, Arguments, Named, Operator

Buffers = Sequence[Tensor | None]  # the residual, bias, mean, variance, gamma and beta


class FusedSite(LineSite):
    """Where it has no plan, the line calls its own site and then Inductor's kernel."""

    def __init__(self, operator: Operator, name: str, key: str, *, is_fixed: bool) -> None:
        super().__init__(operator, name, lambda *arguments, **named: None, key, is_fixed=is_fixed)
        self._serve = self._launch
        self._pointwise = Pointwise()  # the same at every call, as are the buffers' dtypes: the site's name holds them
        self._folds = Recent[BoundProblem, Choice](MOST_ROUTES)

    def entry(self) -> Callable[..., Any]:
        @hidden_from_dynamo
        def choose(plain: Callable[..., Any], fused: list[bool], pointwise: Any, *buffers: Any) -> Callable[..., Any]:
            if self._unseen_left <= 0:
                self._pointwise = Pointwise._make(pointwise)
                return partial(self._call, plain, fused, buffers)
            self._unseen_left -= 1
            if self._latest and self.operator.is_on:
                self._latest.calls += 1
            return plain

        return choose

    @hidden_from_dynamo
    def _call(self, plain: Any, fused: list[bool], buffers: Buffers, /, *arguments: Any, **named: Any) -> Any:
        arguments = self._in_order(arguments, named)
        if self.takes(arguments, named):
            route = self.route(arguments, named)
            # A recording needs the plain problem too, since that is what a fused plan has to beat.
            may_serve = self._note(route) and not route.on_call and self._may_bypass_dispatcher(arguments[:3])
            if may_serve and (result := self.serve(route, arguments, {**named, "buffers": buffers})) is not None:
                fused.append(True)
                return result
            if route.on_call or route.missed or route.pending or route.build_at < inf:
                route.count()
            else:  # the plain call counts for both
                self._latest = None
        return plain(*arguments, **named)

    def route(self, arguments: Arguments, named: Named) -> Route:
        operator, routes = self.operator, self.operator.routes
        signature = operator.adapter.signature(*arguments, **named), self._pointwise
        known = routes.hot.get(signature) or routes.get(signature)
        return known or routes.add(
            signature, operator.learn(operator.name, arguments, named | {"pointwise": self._pointwise})
        )

    def _launch(self, bound: list[BoundProblem], pytorchs: Any, arguments: Arguments, named: Named) -> Any:
        (one,), (residual, bias, *norm), out = bound, named["buffers"], named.get("out")
        if not self._pointwise.folds:
            return one.run((*arguments, bias, residual), out)
        if (choice := one.choice) is None or one.is_short_of_memory:
            return None
        try:
            if bias is None and arguments[2] is not None:  # on the CPU a convolution keeps its own
                bias = arguments[2].contiguous()
            if folded := self._folded(one, arguments[1], (bias, *norm)):
                return one.run((arguments[0], folded[0], *arguments[2:], folded[1], residual), out)
        except OUT_OF_MEMORY:
            one.note_short_of_memory()
        except PlanError as error:
            one.give_up(choice, error)
        return None

    def _folded(self, one: BoundProblem, w: Tensor, vectors: Buffers) -> tuple[Tensor, Tensor] | None:
        """The weights and bias for this one call. Kept any longer they could go stale, since nothing tells of a write
        through `.data` or from a CUDA graph."""
        has_norm, filters = self._pointwise.norm_eps is not None, one.results[0][0][1]
        if (fold := self._folds.get(one)) is None:
            dtypes = tuple(None if each is None else DTYPES[each.dtype] for each in vectors)
            sizes = filters, prod(w.shape[1:]) * has_norm
            step = fold_norm.FoldNorm(DTYPES[w.dtype], *sizes, dtypes, self._pointwise.norm_eps or 0.0)
            executor: Any = self.operator.router.executors[w.get_device()]
            fold = self._folds.add(one, fold_norm.built(executor.backend, one.problem, step))
        w = one.laid_out(1, w)
        folded_w = one.empty((*w.shape,), w.stride(), w.dtype) if has_norm else w
        folded = folded_w, one.empty((filters,), (1,), w.dtype)
        pointers = [0 if each is None else address_of(each) for each in (w, *folded, *vectors)]
        return folded if pointers[0] % 16 == 0 and one.launch(fold, pointers) else None
