"""How our convolution kernels end: with the epilogue, or with a second kernel that adds up partial sums."""

from pretune.backends.program import Kernel, Pointer, ProgramSource
from pretune.backends.steps import Sum
from pretune.backends.triton.sum import sum_kernel
from pretune.schema.conv import RESIDUALS, Conv
from pretune.schema.tensor import Operand


def epilogue(problem: Conv) -> dict[str, object]:
    return {
        "BIAS": problem.bias,
        "RESIDUAL": RESIDUALS.index(problem.residual or "none"),
        "ACTIVATION": problem.activation,
        "NEGATIVE_SLOPE": problem.negative_slope,
    }


def then_summed(problem: Conv, kernel: Kernel, parts: int) -> ProgramSource:
    """The kernel's last argument, the filter gradient, gives way to its partial sums."""
    return summed_after(problem, kernel._replace(arguments=(*kernel.arguments[:-1], Pointer(None))), parts)


def summed_after(problem: Conv, kernel: Kernel, parts: int) -> ProgramSource:
    """The kernel leaves that many partial sums of the result in the workspace."""
    size = problem.result.size
    partial = Operand("partial", "f32", (1, parts, size), (0, size, 1))
    step = Sum(partial, Operand("total", problem.result.dtype, (1, size), (size, 1)))
    return ProgramSource((kernel, sum_kernel(step, Pointer(None), Pointer(2))), partial.nbytes)
