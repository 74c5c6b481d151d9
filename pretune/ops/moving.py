"""A plan found at one size, moved to another of its family."""

from msgspec.structs import replace

from pretune.backends.interface import Backend
from pretune.ops import rewrites
from pretune.schema.box import Box
from pretune.schema.errors import PlanError, ProblemError
from pretune.schema.family import Family
from pretune.schema.plan import Composite, Inner, Plan
from pretune.schema.problem import Problem


def movable(plan: Plan, family: Family) -> Plan:
    """Without its inner problems, so that it is the same plan, with the same id, at whatever size it was found."""
    if not isinstance(plan, Composite):
        return plan
    anywhere = family.over(Box.around([family.of.sizes(family.places)]))
    return replace(plan, inner=tuple(Inner(anywhere, movable(part.plan, family)) for part in plan.inner))


def moved(plan: Plan, problem: Problem) -> Plan:
    """Raises PlanError if a rewrite does not hold at this size. Building it has the libraries' own checks."""
    if not isinstance(plan, Composite):
        return plan
    try:
        problems = rewrites.recipe(plan.rewrite, plan.options, problem).inner_problems
    except ProblemError as error:
        raise PlanError(f"the {plan.rewrite} rewrite gives no problem at this size: {error}") from None
    # A rewrite that works in parts has one more inner problem at the sizes that leave a remainder.
    parts = plan.inner + plan.inner[-1:] * len(problems)
    return replace(
        plan, inner=tuple(Inner(inner, moved(part.plan, inner)) for inner, part in zip(problems, parts, strict=False))
    )


def is_library_compiled(backend: Backend, problem: Problem, plan: Plan) -> bool:
    """Such a plan holds no range: the library would compile it for each size, and hold Python's lock meanwhile."""
    if isinstance(plan, Composite):
        return any(is_library_compiled(backend, part.problem, part.plan) for part in plan.inner)
    return backend.library(problem, type(plan)).compiles(problem, plan)
