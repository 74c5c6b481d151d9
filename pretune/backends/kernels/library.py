"""Our own kernels, offered to the search beside the libraries' plans."""

from collections.abc import Iterable
from functools import lru_cache
from types import ModuleType

from pretune.backends.cuda.compiler import Compiler
from pretune.backends.interface import Code, Compiling, Executable, Library
from pretune.backends.kernels import (
    decode_columns,
    decode_staged,
    depthwise,
    depthwise_filter,
    depthwise_rows,
    depthwise_rows_filter,
    depthwise_tall_filter,
    halo,
    halo_filter,
    pool,
    pool_loop,
    thin,
    thin_filter,
)
from pretune.backends.program import ProgramSource, program_key
from pretune.schema.errors import PlanError
from pretune.schema.plan import KernelPlan, Plan, options
from pretune.schema.problem import Problem
from pretune.schema.record import Policy

# Each has variants(problem), the options that it takes with the likeliest first, and source(problem, **options).
# One that sets IS_DEFAULT also runs untimed, on a miss.
KERNELS: dict[str, dict[str, ModuleType]] = {
    "conv": {
        "depthwise": depthwise,
        "depthwise_tall_filter": depthwise_tall_filter,
        "depthwise_filter": depthwise_filter,
        "depthwise_rows": depthwise_rows,
        "depthwise_rows_filter": depthwise_rows_filter,
        "halo": halo,
        "halo_filter": halo_filter,
        "thin": thin,
        "thin_filter": thin_filter,
    },
    "gemm": {"decode_columns": decode_columns, "decode_staged": decode_staged},
    "pool": {"pool": pool, "pool_loop": pool_loop},
}
_LISTED = 6


class OwnKernels(Library):
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler

    def heuristics(self, problem: Problem, policy: Policy) -> Iterable[Plan]:
        names = (name for name, module in KERNELS[problem.op].items() if hasattr(module, "IS_DEFAULT"))
        return [plan for name in names for plan in _plans(name, problem)[:1]]

    def listed(self, problem: Problem, workspace_limit: int) -> Iterable[Plan]:
        return [plan for name in KERNELS[problem.op] for plan in _plans(name, problem)[:_LISTED]]

    def neighbours(self, problem: Problem, plan: KernelPlan) -> Iterable[Plan]:
        return [other for other in _plans(plan.name, problem) if len(set(other.options) - set(plan.options)) == 1]

    def everything(self, problem: Problem) -> Iterable[Plan]:
        return [plan for name in KERNELS[problem.op] for plan in _plans(name, problem)]

    def precompile(self, problem: Problem, plan: KernelPlan) -> Compiling:
        return self._compiler.precompile(kernel_source(problem, plan))

    def build(self, problem: Problem, plan: KernelPlan, code: Code) -> Executable:
        return self._compiler.build(program_key(problem, plan), lambda: kernel_source(problem, plan), code)


@lru_cache(maxsize=64)
def _plans(name: str, problem: Problem) -> list[KernelPlan]:
    module = KERNELS.get(problem.op, {}).get(name)
    return [KernelPlan(name, options(**chosen)) for chosen in module.variants(problem)] if module else []


def kernel_source(problem: Problem, plan: KernelPlan) -> ProgramSource:
    if plan not in _plans(plan.name, problem):
        raise PlanError(f"this release has no {plan.name!r} kernel with {dict(plan.options)} for this problem")
    source: ProgramSource = KERNELS[problem.op][plan.name].source(problem, **dict(plan.options))
    return source
