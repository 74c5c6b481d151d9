"""The kernel of each kind of step."""

from functools import lru_cache

from pretune.backends.program import Kernel, Pointer, ProgramSource
from pretune.backends.steps import Copy, Finish, KernelStep, Split, Sum
from pretune.backends.triton.copy import copy_kernel
from pretune.backends.triton.finish import finish_kernel
from pretune.backends.triton.pieces import pieces_kernel
from pretune.backends.triton.sum import sum_kernel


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
            return sum_kernel(step, Pointer(0), Pointer(1))
        case Split():
            return pieces_kernel(step)
    return step.kernel()
