"""Rewrites put a problem into a form that the libraries run well, or run at all.

Each is a module with
- `is_valid(problem, **options)`: whether it computes the problem, however slowly;
- `variants(problem)`: the options that may pay, of which the valid ones are tried;
- `recipe(problem, **options)`: its steps;
- optionally `rescues(problem)`: those of the variants that may serve untimed when the library has no plan;
- optionally `in_parts(problem, need)`: options under which a plan that takes `need` bytes would fit the default limit;
- optionally `NESTING`: which rewrites may pay inside it.

Stored plans name a rewrite and its options, so what a released pair computes must not change.
"""

from collections.abc import Collection, Iterator
from functools import lru_cache

from pretune.backends.staging import Nesting
from pretune.backends.steps import Recipe
from pretune.ops import table
from pretune.schema.errors import PlanError
from pretune.schema.plan import Options, options
from pretune.schema.problem import Problem


def exist_for(problem: Problem) -> bool:
    return bool(table.rewrites(problem.op))


def nesting(name: str, problem: Problem) -> Nesting:
    return getattr(table.rewrites(problem.op).get(name), "NESTING", Nesting())


def variants(problem: Problem, without: Collection[str] = ()) -> Iterator[tuple[str, Options]]:
    return _offered("variants", problem, without)


def rescues(problem: Problem, inside: str | None = None) -> list[tuple[str, Options]]:
    """In the order to try them: splitting the batch is the last resort. One may have inside it only those that its op
    lists after it."""
    names = list(table.rewrites(problem.op))
    offered = _offered("rescues", problem, names[: names.index(inside) + 1] if inside else ())
    return sorted(offered, key=lambda rescue: rescue[0] == "split_batch")


def in_parts(problem: Problem, need: int) -> Iterator[tuple[str, Options]]:
    return _offered("in_parts", problem, (), need)


def is_valid(name: str, chosen: Options, problem: Problem) -> bool:
    module = table.rewrites(problem.op).get(name)
    try:
        return module is not None and bool(module.is_valid(problem, **dict(chosen)))
    except TypeError:  # other options than it takes
        return False


@lru_cache(maxsize=256)
def recipe(name: str, chosen: Options, problem: Problem) -> Recipe:
    if not is_valid(name, chosen, problem):
        raise PlanError(f"this release has no rewrite {name!r} with {dict(chosen)} for this problem")
    steps: Recipe = table.rewrites(problem.op)[name].recipe(problem, **dict(chosen))
    return steps


def _offered(kind: str, problem: Problem, without: Collection[str], *more: int) -> Iterator[tuple[str, Options]]:
    for name, module in table.rewrites(problem.op).items():
        if name not in without and hasattr(module, kind):
            for chosen in getattr(module, kind)(problem, *more):
                if module.is_valid(problem, **chosen):
                    yield name, options(**chosen)
