"""Build the kernel that prepares fused problems' weights and biases."""

from pretune.backends.triton.fold_norm import MOST_LAYERS, FoldNorms, Layer
from pretune.runtime.choice import Choice
from pretune.runtime.executor import Executor
from pretune.schema.plan import KernelPlan
from pretune.schema.problem import Problem

__all__ = ["MOST_LAYERS", "Layer", "built"]


def built(executor: Executor, problem: Problem, layers: tuple[Layer, ...]) -> Choice:
    """As a choice for one of the problems, so that it is launched, captured and replayed as their plans are."""
    with executor.backend.building():
        kernel = executor.backend.kernel(FoldNorms(layers), {})
    return Choice(problem, "heuristic", KernelPlan("fold_norm"), 0, None, None, kernel, True)
