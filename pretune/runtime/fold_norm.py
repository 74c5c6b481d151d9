"""Build the kernel that prepares a fused problem's weights and bias."""

from pretune.backends.interface import Backend
from pretune.backends.kernels.fold_norm import FoldNorm
from pretune.runtime.choice import Choice
from pretune.schema.plan import KernelPlan
from pretune.schema.problem import Problem

__all__ = ["FoldNorm", "built"]


def built(backend: Backend, problem: Problem, step: FoldNorm) -> Choice:
    """As a choice, so that it is launched, captured and replayed as the problem's plan is."""
    with backend.building():
        return Choice(problem, "heuristic", KernelPlan("fold_norm"), 0, None, None, backend.kernel(step, {}), True)
