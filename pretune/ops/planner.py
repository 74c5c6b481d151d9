"""Build any plan on any back end, and find a problem's default plans."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from pretune.backends.composite import CompositeExecutable, scratch_bytes
from pretune.backends.interface import Backend, Code, Compiling, Executable
from pretune.backends.program import ProgramSource
from pretune.backends.steps import Call, Recipe
from pretune.backends.triton.steps import program_for
from pretune.ops import rewrites
from pretune.schema import wire
from pretune.schema.errors import DamagedData, PlanError
from pretune.schema.plan import Composite, Inner, Plan, describe_plan
from pretune.schema.problem import Problem
from pretune.schema.record import Policy


class Built(NamedTuple):
    plan: Plan
    executable: Executable


def build(backend: Backend, problem: Problem, plan: Plan, code: Code | None = None) -> Executable:
    """Raises PlanError if the plan does not fit the problem or the back end."""
    if isinstance(plan, Composite):
        recipe = _recipe(problem, plan)
        inner = {part.problem: build(backend, part.problem, part.plan, code) for part in plan.inner}
        return CompositeExecutable(backend, problem, recipe, inner, code or {})
    if type(plan) not in backend.kinds_of_plan(problem):
        raise PlanError(f"{describe_plan(plan, brief=True)} does not run on {backend.target.id}")
    return backend.library(problem, type(plan)).build(problem, plan, code or {})


def precompile(backend: Backend, problem: Problem, plan: Plan) -> Compiling:
    """Start on whatever `build` would compile. Once these futures are done, it is quick."""
    if not isinstance(plan, Composite):
        return backend.library(problem, type(plan)).precompile(problem, plan)
    kernels = [step for step in _recipe(problem, plan).steps if not isinstance(step, Call)]
    return [future for step in kernels for future in backend.precompile_kernel(step)] + [
        future for part in plan.inner for future in precompile(backend, part.problem, part.plan)
    ]


def machine_code(backend: Backend, uses: Iterable[tuple[Problem, Plan]]) -> Code:
    """Our kernels in these plans, compiled for a back end for any size."""
    sources: list[ProgramSource] = []
    for problem, plan in uses:
        with suppress(PlanError):
            sources += list(_sources(backend, problem, plan))
    return backend.machine_code(sources)


def _sources(backend: Backend, problem: Problem, plan: Plan) -> Iterator[ProgramSource]:
    if not isinstance(plan, Composite):
        yield from backend.library(problem, type(plan)).sources(problem, plan)
        return
    yield from (program_for(step) for step in _recipe(problem, plan).steps if not isinstance(step, Call))
    for part in plan.inner:
        yield from _sources(backend, part.problem, part.plan)


def defaults(backend: Backend, problem: Problem, policy: Policy, inside: str | None = None) -> Iterator[Built]:
    """Untimed plans that meet the policy, but for capture: the library's own, then those in which rewrites help it."""
    for kind in backend.kinds_of_plan(problem):
        library = backend.library(problem, kind)
        for plan in library.heuristics(problem, policy):
            try:
                executable = library.build(problem, plan, {})
            except PlanError:
                continue
            if meets(executable, policy):
                yield Built(plan, executable)
    for name, options in rewrites.rescues(problem, inside):
        recipe = rewrites.recipe(name, options, problem)
        room = policy.most_bytes - scratch_bytes(recipe)
        if room < 0 or recipe.full_precision < policy.full_precision:
            continue
        inner_policy = msgspec.structs.replace(policy, workspace_limit=room)
        problems = recipe.inner_problems
        for parts in zip(*(defaults(backend, inner, inner_policy, name) for inner in problems), strict=False):
            built = dict(zip(problems, parts, strict=True))
            plan = Composite(name, options, tuple(Inner(inner, part.plan) for inner, part in built.items()))
            executables = {inner: part.executable for inner, part in built.items()}
            yield Built(plan, CompositeExecutable(backend, problem, recipe, executables, {}))


def meets(executable: Executable, policy: Policy) -> bool:
    if executable.workspace_bytes > policy.most_bytes:
        return False
    if not (policy.deterministic or policy.full_precision):
        return True  # asking cuDNN for an engine's notes takes a millisecond
    traits = executable.traits()
    return traits.deterministic >= policy.deterministic and traits.full_precision >= policy.full_precision


def pack_code(executable: Executable) -> bytes | None:
    """The attachment that lets a runtime build this plan without compiling."""
    code = executable.code()
    attachment = wire.pack(code)
    return attachment if code and len(attachment) <= wire.MAX_ATTACHMENT_BYTES else None


def unpack_code(attachment: bytes | None) -> Code:
    """An attachment only saves time, so one that cannot be read is as good as none."""
    with suppress(DamagedData):
        return wire.unpack(attachment or b"", dict[str, bytes], "attachment", wire.MAX_ATTACHMENT_BYTES)
    return {}


def _recipe(problem: Problem, plan: Composite) -> Recipe:
    recipe = rewrites.recipe(plan.rewrite, plan.options, problem)
    if recipe.inner_problems != [part.problem for part in plan.inner]:
        raise PlanError(f"the inner plans were found for other problems than the {plan.rewrite} rewrite gives")
    return recipe
