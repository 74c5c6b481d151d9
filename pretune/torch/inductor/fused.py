"""The site of a call and the pointwise kernel after it."""

from collections.abc import Callable
from functools import partial
from math import inf, prod
from typing import Any

from pretune.runtime.fold_norm import Layer
from pretune.schema.aten.fused import Pointwise
from pretune.schema.errors import PlanError
from pretune.torch.binding import OUT_OF_MEMORY, BoundProblem
from pretune.torch.inductor.folding import Fold, Folded, Folder, Sources
from pretune.torch.inductor.line import LineSite
from pretune.torch.internals import DTYPES, hidden_from_dynamo
from pretune.torch.sites.site import Arguments, Named, Operator


class FusedSite(LineSite):
    """Where it has no plan, the line calls its own site and then Inductor's kernel."""

    host_us = 20.0

    def __init__(self, operator: Operator, name: str, key: str, *, is_fixed: bool) -> None:
        super().__init__(operator, name, lambda plain, *line: plain, key, is_fixed=is_fixed)
        self._serve, self._folder = self._launch, Folder()
        self._pointwise = Pointwise()  # the same at every call, as are the buffers' dtypes: the site's name holds them
        self._fold: Fold | None = None

    @hidden_from_dynamo
    def call(self, plain: Callable[..., Any], *line: Any) -> Callable[..., Any]:
        """`line` is what `skipping.Skip` writes."""
        return partial(self._call, plain, line)

    def _is_counted_elsewhere(self) -> bool:
        return False

    @hidden_from_dynamo
    def _call(self, plain: Any, line: Any, /, *arguments: Any, **named: Any) -> Any:
        named["line"] = line
        result = self._serve_again(arguments, named) if self._served else None
        del named["line"]
        if result is None and self.takes(arguments := self._in_order(arguments, named), named):
            self._pointwise = Pointwise(*line[1])
            route = self.operator.route(arguments, named, self._pointwise)
            # A recording needs the plain problem too, since that is what a fused plan has to beat.
            if self._note(route) and not route.on_call and self._may_bypass_dispatcher(arguments[:3]):
                result = self.serve(route, arguments, named | {"line": line})
            if result is None and (route.on_call or route.missed or route.pending or route.build_at < inf):
                route.count()
            elif result is None:  # the plain call counts for both
                self._latest = None
        if result is None:
            return plain(*arguments, **named)
        line[0].append(True)
        return result

    def _launch(self, bound: list[BoundProblem], pytorchs: Any, arguments: Arguments, named: Named) -> Any:
        (one,), (_, _, group, place, residual, *vectors) = bound, named["line"]
        if not self._pointwise.folds:
            return one.run((*arguments, vectors[0], residual), named.get("out"))
        if (choice := one.choice) is None or one.relaid or one.is_short_of_memory:
            return None
        ready, served = group or (dict[int, Folded](), dict[int, Fold]())
        sources = arguments[1], *vectors
        served[place] = fold = self._fold if self._fold and self._fold.bound is one else self._new_fold(one, sources)
        try:
            for w, bias in [ready.pop(place)] if place in ready else self._folder.fold([fold], [sources]):
                return one.run((arguments[0], w, *arguments[2:], bias, residual), named.get("out"))
        except OUT_OF_MEMORY:
            one.note_short_of_memory()
        except PlanError as error:
            one.give_up(choice, error)
        return None

    def _new_fold(self, one: BoundProblem, sources: Sources) -> Fold:
        w: Any = sources[0]
        dtypes, eps = (
            tuple(each if each is None else DTYPES[each.dtype] for each in sources[1:]),
            self._pointwise.norm_eps,
        )
        layer = Layer(DTYPES[w.dtype], one.results[0][0][1], 0 if eps is None else prod(w.shape[1:]), dtypes, eps or 0)
        executor: Any = self.operator.router.executors[w.get_device()]
        new_w = partial(one.empty, (*w.shape,), w.stride(), w.dtype) if layer.filter_size else None
        self._fold = fold = Fold(layer, executor, one, new_w, partial(one.empty, (layer.filters,), (1,), w.dtype))
        return fold
