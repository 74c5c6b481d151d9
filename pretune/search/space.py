"""The candidates for a problem: where a search starts, and the moves that it can make from each."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, islice

from msgspec.structs import replace

from pretune.backends.composite import scratch_bytes
from pretune.backends.interface import Backend
from pretune.ops import rewrites
from pretune.schema.plan import Composite, CublasLtPlan, Inner, KernelPlan, Options, Plan, leaves
from pretune.schema.problem import Problem

_MOST_NESTED = 3
_TRIED_PER_REWRITE = 3  # before a rewrite is judged, since its inner heuristic may be a poor one


def engine_of(plan: Plan) -> Hashable:
    """Plans with the same engine may share a fault, so one cannot vouch for the other."""
    leaf = leaves(plan)[0]
    name = next((getattr(leaf, field) for field in ("engine", "name", "algorithm") if hasattr(leaf, field)), None)
    return _rewrites_of(plan), type(leaf).__name__, name


def family_of(plan: Plan) -> Hashable:
    """Plans that share their search time: an engine's, with cuBLASLt's split-K plans apart from its others."""
    leaf = leaves(plan)[0]
    return engine_of(plan), leaf.split_k > 1 if isinstance(leaf, CublasLtPlan) else None


def _rewrites_of(plan: Plan) -> tuple[Hashable, ...]:
    return (plan.rewrite, plan.options, *_rewrites_of(plan.inner[0].plan)) if isinstance(plan, Composite) else ()


def _variants(problem: Problem, used: tuple[str, ...]) -> Iterable[tuple[str, Options]]:
    return rewrites.variants(problem, without=used) if len(used) < _MOST_NESTED else ()


class Space:
    def __init__(self, backend: Backend, workspace_limit: int) -> None:
        self._backend, self._limit = backend, workspace_limit
        self._lists: dict[Problem, list[Plan]] = {}

    def listed(self, problem: Problem) -> list[Plan]:
        if problem not in self._lists:
            lists = (library.listed(problem, self._limit) for library in self._backend.libraries(problem))
            self._lists[problem] = list(dict.fromkeys(chain.from_iterable(lists)))
        return self._lists[problem]

    def everything(self, problem: Problem) -> Iterator[Plan]:
        return chain.from_iterable(library.everything(problem) for library in self._backend.libraries(problem))

    def rewritten(self, problem: Problem, used: tuple[str, ...] = ()) -> Iterator[Plan]:
        """Each rewrite that applies, around the first few plans of its inner problems."""
        for name, options in _variants(problem, used):
            yield from self._around(problem, name, options, used)

    def moves(self, problem: Problem, plan: Plan, used: tuple[str, ...] = ()) -> Iterator[Plan]:
        """For a library's plan, its neighbours. For a composite, the same rewrite around other inner plans."""
        if not isinstance(plan, Composite):
            yield from self._backend.library(problem, type(plan)).neighbours(problem, plan)
            return
        used = (*used, plan.rewrite)
        for place, (inner, current) in enumerate((part.problem, part.plan) for part in plan.inner):
            deeper = self.rewritten(inner, used) if rewrites.nesting(plan.rewrite, problem).later else ()
            for other in chain(self.listed(inner), deeper, self.moves(inner, current, used)):
                yield replace(plan, inner=(*plan.inner[:place], Inner(inner, other), *plan.inner[place + 1 :]))

    def _around(self, problem: Problem, name: str, options: Options, used: tuple[str, ...]) -> Iterator[Plan]:
        recipe = rewrites.recipe(name, options, problem)
        if recipe.full_precision and scratch_bytes(recipe) <= self._limit:
            starts = [self._starts(inner, (*used, name)) for inner in recipe.inner_problems]
            for plans in zip(*starts, strict=False):
                yield Composite(name, options, tuple(map(Inner, recipe.inner_problems, plans)))

    def _starts(self, problem: Problem, used: tuple[str, ...]) -> list[Plan]:
        nesting = rewrites.nesting(used[-1], problem)
        if wanted := nesting.makes_room_for:
            offered = [options for name, options in _variants(problem, used) if name == wanted]
            if starts := [plan for options in offered for plan in self._around(problem, wanted, options, used)]:
                return starts
        listed = self.listed(problem)
        starts = listed[:_TRIED_PER_REWRITE] + [plan for plan in listed if isinstance(plan, KernelPlan)][:1]
        if nesting.at_once or not listed:
            starts += islice(self.rewritten(problem, used), 0, None, 1 if listed else _TRIED_PER_REWRITE)
        return starts
