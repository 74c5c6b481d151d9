"""Our own convolution kernels, offered to the search beside the libraries' plans. They are never a default."""

from collections.abc import Iterable, Sequence

from pretune.backends.cuda.compiler import Compiler
from pretune.backends.interface import Code, Compiling, Executable, Library
from pretune.backends.kernels import depthwise, depthwise_filter
from pretune.backends.kernels.steps import kernel_for
from pretune.backends.program import Kernel
from pretune.schema.errors import PlanError
from pretune.schema.plan import KernelPlan, Plan, options
from pretune.schema.problem import Problem
from pretune.schema.record import Policy

# Each has variants(problem), the options that it takes with the likeliest first, and kernel(problem, **options).
# One that leaves partial sums also has reduction(problem, **options), the step that adds them up.
_KERNELS = {"depthwise": depthwise, "depthwise_filter": depthwise_filter}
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
        kernels, _ = _passes(problem, plan)
        return [future for kernel in kernels for future in self._compiler.precompile(kernel)]

    def build(self, problem: Problem, plan: KernelPlan, code: Code) -> Executable:
        kernels, scratch_bytes = _passes(problem, plan)
        first, *rest = (self._compiler.build(kernel, code) for kernel in kernels)
        return _TwoPasses(first, rest[0], scratch_bytes) if rest else first


class _TwoPasses(Executable):
    compiled = True

    def __init__(self, partial: Executable, total: Executable, workspace_bytes: int) -> None:
        self._partial, self._total, self.workspace_bytes = partial, total, workspace_bytes

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        self._partial.launch((pointers[0], pointers[1], workspace), 0, stream)
        self._total.launch((workspace, pointers[2]), 0, stream)

    def code(self) -> Code:
        return {**self._partial.code(), **self._total.code()}


def _plans(name: str, problem: Problem) -> list[KernelPlan]:
    return [KernelPlan(name, options(**chosen)) for chosen in _KERNELS[name].variants(problem)]


def _passes(problem: Problem, plan: KernelPlan) -> tuple[list[Kernel], int]:
    """The kernels, and the bytes of scratch between them."""
    if plan.name not in _KERNELS or plan not in _plans(plan.name, problem):
        raise PlanError(f"this release has no {plan.name!r} kernel with {dict(plan.options)} for this problem")
    module, chosen = _KERNELS[plan.name], dict(plan.options)
    if not hasattr(module, "reduction"):
        return [module.kernel(problem, **chosen)], 0
    reduction = module.reduction(problem, **chosen)
    return [module.kernel(problem, **chosen), kernel_for(reduction)], reduction.source.nbytes
