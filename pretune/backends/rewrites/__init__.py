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
from types import ModuleType

from pretune.backends.rewrites import conv, gemm
from pretune.backends.rewrites.staging import Nesting
from pretune.backends.steps import Recipe
from pretune.schema.errors import PlanError
from pretune.schema.plan import Options, options
from pretune.schema.problem import Problem

# A rescue may have inside it only those that are listed after it.
_REWRITES: dict[str, list[ModuleType]] = {"conv": conv.REWRITES, "gemm": gemm.REWRITES}
_BY_NAME = {op: {module.__name__.rpartition(".")[2]: module for module in modules} for op, modules in _REWRITES.items()}
NESTING: dict[str, Nesting] = {
    name: getattr(module, "NESTING", Nesting()) for modules in _BY_NAME.values() for name, module in modules.items()
}


def exist_for(problem: Problem) -> bool:
    return problem.op in _REWRITES


def variants(problem: Problem, without: Collection[str] = ()) -> Iterator[tuple[str, Options]]:
    return _offered("variants", problem, without)


def rescues(problem: Problem, inside: str | None = None) -> list[tuple[str, Options]]:
    """In the order to try them: splitting the batch is the last resort."""
    names = list(_BY_NAME.get(problem.op, ()))
    offered = _offered("rescues", problem, names[: names.index(inside) + 1] if inside else ())
    return sorted(offered, key=lambda rescue: rescue[0] == "split_batch")


def in_parts(problem: Problem, need: int) -> Iterator[tuple[str, Options]]:
    return _offered("in_parts", problem, (), need)


def is_valid(name: str, chosen: Options, problem: Problem) -> bool:
    module = _BY_NAME.get(problem.op, {}).get(name)
    try:
        return module is not None and bool(module.is_valid(problem, **dict(chosen)))
    except TypeError:  # other options than it takes
        return False


@lru_cache(maxsize=256)
def recipe(name: str, chosen: Options, problem: Problem) -> Recipe:
    if not is_valid(name, chosen, problem):
        raise PlanError(f"this release has no rewrite {name!r} with {dict(chosen)} for this problem")
    steps: Recipe = _BY_NAME[problem.op][name].recipe(problem, **dict(chosen))
    return steps


def _offered(kind: str, problem: Problem, without: Collection[str], *more: int) -> Iterator[tuple[str, Options]]:
    for name, module in _BY_NAME.get(problem.op, {}).items():
        if name not in without and hasattr(module, kind):
            for chosen in getattr(module, kind)(problem, *more):
                if module.is_valid(problem, **chosen):
                    yield name, options(**chosen)
