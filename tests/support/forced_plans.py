"""Records that win without a search. Their plans vary with the problem, so our kernels and rewrites are run too."""

import random
from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from pretune.ops import planner, rewrites
from pretune.ops.moving import is_library_compiled
from pretune.ops.table import open_backend
from pretune.schema.errors import PlanError
from pretune.schema.plan import KernelPlan
from pretune.schema.record import DEFAULT_WORKSPACE_LIMIT, Policy
from pretune.search.space import Space
from pretune.search.tuning import recheck
from tests.support import records
from tests.support.tuning import profiler_on

POLICY = Policy(DEFAULT_WORKSPACE_LIMIT, full_precision=True)
REWRITTEN_SHARE = 0.3  # a rewrite compiles several kernels
_backend = cache(open_backend)


def forced(device, problem, barred=()):
    """A result whose one plan builds, and has not been verified. None if no candidate builds."""
    backend = _backend(0 if device == "cuda" else "cpu")
    with backend.building():
        for plan in _candidates(backend, problem):
            with suppress(PlanError):
                if plan in barred or (problem.op == "conv" and is_library_compiled(backend, problem, plan)):
                    continue  # such an engine compiles for seconds
                if planner.meets(built := planner.build(backend, problem, plan), POLICY):
                    tuned = records.tuned(problem, backend.target.id, [plan], attachment=planner.pack_code(built))
                    traits = {"deterministic": False, "capturable": False}
                    ranked = replace(tuned.record.plans[0], workspace_bytes=built.workspace_bytes, **traits)
                    return replace(tuned, record=replace(tuned.record, plans=(ranked,)))
    return None


def rejection(device, tuned):
    """Why a worker would not have stored that plan, or None."""
    (reason,) = recheck(tuned, profiler_on("cpu" if device == "cpu" else 0), lambda step: None).values()
    return reason


def _candidates(backend, problem):
    chance, space = random.Random(repr(problem)), Space(backend, DEFAULT_WORKSPACE_LIMIT)

    def shuffled(items):
        return sorted(items, key=lambda _: chance.random())

    def rewritten():
        for name, options in shuffled(rewrites.variants(problem, without=())):
            yield from shuffled(space._around(problem, name, options, ()))

    if chance.random() < REWRITTEN_SHARE:
        yield from rewritten()
    listed = shuffled(space.listed(problem))
    if chance.random() < 0.5:
        yield from (plan for plan in listed if isinstance(plan, KernelPlan))
    yield from listed
    yield from rewritten()
    yield from (built.plan for built in planner.defaults(backend, problem, POLICY))
