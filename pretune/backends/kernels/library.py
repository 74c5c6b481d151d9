"""Our own kernels, offered to the search beside the libraries' plans."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

from pretune.backends.interface import Code, Compiling, Executable, Library
from pretune.backends.program import ProgramSource, program_key
from pretune.schema.errors import PlanError
from pretune.schema.plan import KernelPlan, Plan, options
from pretune.schema.problem import Problem
from pretune.schema.record import Policy

P = TypeVar("P")
C = TypeVar("C")
_LISTED = 6


class OwnKernel(NamedTuple, Generic[P, C]):
    """Stored plans hold its name, and the fields of a configuration, which is a named tuple of integers."""

    name: str
    configs: Callable[[P], Sequence[C]]  # those that run a problem, the likeliest first
    source: Callable[[P, C], ProgramSource]
    is_default: bool = False  # it also runs untimed, on a miss


class OwnKernels(Library[Problem]):
    def __init__(self, kernels: Iterable[OwnKernel[Any, Any]], backend: Any) -> None:
        self._kernels, self._compiler = {kernel.name: kernel for kernel in kernels}, backend.compiler

    def heuristics(self, problem: Problem, policy: Policy) -> Iterable[Plan]:
        return self._first(1, problem, (kernel for kernel in self._kernels.values() if kernel.is_default))

    def listed(self, problem: Problem, workspace_limit: int) -> Iterable[Plan]:
        return self._first(_LISTED, problem, self._kernels.values())

    def neighbours(self, problem: Problem, plan: KernelPlan) -> Iterable[Plan]:
        others = _configs(self._kernels.get(plan.name), problem)
        return [other for other in others if len(set(other.options) - set(plan.options)) == 1]

    def everything(self, problem: Problem) -> Iterable[Plan]:
        return self._first(None, problem, self._kernels.values())

    def precompile(self, problem: Problem, plan: KernelPlan) -> Compiling:
        compiling: Compiling = self._compiler.precompile(self.sources(problem, plan)[0])
        return compiling

    def build(self, problem: Problem, plan: KernelPlan, code: Code) -> Executable:
        built: Executable = self._compiler.build(
            program_key(problem, plan), lambda: self.sources(problem, plan)[0], code
        )
        return built

    def sources(self, problem: Problem, plan: KernelPlan) -> Sequence[ProgramSource]:
        configs = _configs(self._kernels.get(plan.name), problem)
        if plan not in configs:
            raise PlanError(f"this release has no {plan.name!r} kernel with {dict(plan.options)} for this problem")
        return [self._kernels[plan.name].source(problem, configs[plan])]

    def _first(self, count: int | None, problem: Problem, kernels: Iterable[OwnKernel[Any, Any]]) -> list[Plan]:
        return [plan for kernel in kernels for plan in list(_configs(kernel, problem))[:count]]


@lru_cache(maxsize=64)
def _configs(kernel: OwnKernel[Any, Any] | None, problem: Problem) -> dict[KernelPlan, Any]:
    if kernel is None:
        return {}
    return {KernelPlan(kernel.name, options(**config._asdict())): config for config in kernel.configs(problem)}
