"""Rewrites put a problem into a form that the libraries run well, or run at all.

Each is a module with
- `variants(problem)`: the options with which it applies and may pay;
- `recipe(problem, **options)`: its steps;
- optionally `rescues(problem)`: those of the variants that may serve untimed when the library has no plan;
- optionally `NESTING`: which rewrites may pay inside it.

Stored plans name a rewrite and its options, so what a released pair computes must not change.
"""

from collections.abc import Collection, Iterator
from functools import lru_cache
from types import ModuleType

from pretune.backends.rewrites import (
    flip,
    layout,
    merge_groups,
    pad,
    pad_channels,
    pad_input,
    patches,
    ragged,
    realign,
    space_to_depth,
    split_batch,
    split_matrix,
    transpose,
    unfuse,
)
from pretune.backends.rewrites.staging import Nesting
from pretune.backends.steps import Recipe
from pretune.schema.errors import PlanError
from pretune.schema.plan import Options, options
from pretune.schema.problem import Problem

# A rescue may have inside it only those that are listed after it.
_REWRITES: dict[str, list[ModuleType]] = {
    "conv": [
        split_batch,
        unfuse,
        realign,
        layout,
        pad_input,
        space_to_depth,
        patches,
        pad_channels,
        flip,
        merge_groups,
    ],
    "gemm": [split_matrix, transpose, pad, unfuse, ragged],
}
_BY_NAME = {op: {module.__name__.rpartition(".")[2]: module for module in modules} for op, modules in _REWRITES.items()}
NESTING: dict[str, Nesting] = {
    name: getattr(module, "NESTING", Nesting()) for modules in _BY_NAME.values() for name, module in modules.items()
}


def variants(problem: Problem, without: Collection[str] = ()) -> Iterator[tuple[str, Options]]:
    return _offered("variants", problem, without)


def rescues(problem: Problem, inside: str | None = None) -> list[tuple[str, Options]]:
    """In the order to try them: splitting the batch is the last resort."""
    names = list(_BY_NAME[problem.op])
    offered = _offered("rescues", problem, names[: names.index(inside) + 1] if inside else ())
    return sorted(offered, key=lambda rescue: rescue[0] == "split_batch")


@lru_cache(maxsize=256)
def recipe(name: str, chosen: Options, problem: Problem) -> Recipe:
    if (name, chosen) not in (*variants(problem), *rescues(problem)):
        raise PlanError(f"this release has no rewrite {name!r} with {dict(chosen)} for this problem")
    steps: Recipe = _BY_NAME[problem.op][name].recipe(problem, **dict(chosen))
    return steps


def _offered(kind: str, problem: Problem, without: Collection[str]) -> Iterator[tuple[str, Options]]:
    for name, module in _BY_NAME[problem.op].items():
        if name not in without and hasattr(module, kind):
            for chosen in getattr(module, kind)(problem):
                yield name, options(**chosen)
