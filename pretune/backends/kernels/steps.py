"""The kernel of each kind of step."""

from functools import lru_cache

from pretune.backends.kernels.copy import copy_kernel
from pretune.backends.kernels.finish import finish_kernel, sum_kernel
from pretune.backends.kernels.pieces import pieces_kernel
from pretune.backends.program import Kernel, ProgramSource
from pretune.backends.steps import Copy, Finish, KernelStep, Split, Sum


@lru_cache(maxsize=256)
def program_for(step: KernelStep) -> ProgramSource:
    return ProgramSource((_kernel_for(step),))


def _kernel_for(step: KernelStep) -> Kernel:
    match step:
        case Copy():
            return copy_kernel(step)
        case Finish():
            return finish_kernel(step)
        case Sum():
            return sum_kernel(step)
        case Split():
            return pieces_kernel(step)
    return step.kernel()
