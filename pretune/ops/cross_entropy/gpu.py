"""The libraries that run cross entropy on a GPU."""

from functools import partial

from pretune.backends.interface import Libraries
from pretune.backends.kernels.library import OwnKernels
from pretune.ops.cross_entropy.kernels import online
from pretune.schema.plan import KernelPlan

KERNELS = (online.KERNEL,)
LIBRARIES: Libraries = {KernelPlan: partial(OwnKernels, KERNELS)}
