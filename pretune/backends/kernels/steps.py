"""The kernel of each kind of step."""

from functools import lru_cache

from pretune.backends.kernels.copy import copy_kernel
from pretune.backends.kernels.finish import finish_kernel, sum_kernel
from pretune.backends.kernels.pieces import pieces_kernel
from pretune.backends.kernels.repair import repair_kernel
from pretune.backends.program import Kernel
from pretune.backends.steps import Copy, Finish, KernelStep, Repair, Split


@lru_cache(maxsize=256)
def kernel_for(step: KernelStep) -> Kernel:
    if isinstance(step, Copy):
        return copy_kernel(step)
    if isinstance(step, Repair):
        return repair_kernel(step.problem)
    if isinstance(step, Split):
        return pieces_kernel(step)
    return finish_kernel(step) if isinstance(step, Finish) else sum_kernel(step)
