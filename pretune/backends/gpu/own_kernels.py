"""Our own convolution kernels, offered to the search beside the libraries' plans. They are never a default."""

from collections.abc import Iterable

from pretune.backends.gpu.compiler import Compiler
from pretune.backends.gpu.kernels import depthwise
from pretune.backends.gpu.kernels.source import Kernel
from pretune.backends.interface import Code, Compiling, Executable, Library
from pretune.schema.errors import PlanError
from pretune.schema.plan import KernelPlan, Plan, options
from pretune.schema.problem import Problem
from pretune.schema.record import Policy

# Each has variants(problem), the options that it takes with the likeliest first, and kernel(problem, **options).
_KERNELS = {"depthwise": depthwise}
_LISTED = 6


class OwnKernels(Library):
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler

    def heuristics(self, problem: Problem, policy: Policy) -> Iterable[Plan]:
        return ()

    def listed(self, problem: Problem, workspace_limit: int) -> Iterable[Plan]:
        return [plan for name in _KERNELS for plan in _plans(name, problem)[:_LISTED]]

    def neighbours(self, problem: Problem, plan: KernelPlan) -> Iterable[Plan]:
        return [other for other in _plans(plan.name, problem) if len(set(other.options) - set(plan.options)) == 1]

    def everything(self, problem: Problem) -> Iterable[Plan]:
        return [plan for name in _KERNELS for plan in _plans(name, problem)]

    def precompile(self, problem: Problem, plan: KernelPlan) -> Compiling:
        return self._compiler.precompile(_kernel(problem, plan))

    def build(self, problem: Problem, plan: KernelPlan, code: Code) -> Executable:
        return self._compiler.build(_kernel(problem, plan), code)


def _plans(name: str, problem: Problem) -> list[KernelPlan]:
    return [KernelPlan(name, options(**chosen)) for chosen in _KERNELS[name].variants(problem)]


def _kernel(problem: Problem, plan: KernelPlan) -> Kernel:
    if plan.name not in _KERNELS or plan not in _plans(plan.name, problem):
        raise PlanError(f"this release has no {plan.name!r} kernel with {dict(plan.options)} for this problem")
    kernel: Kernel = _KERNELS[plan.name].kernel(problem, **dict(plan.options))
    return kernel
