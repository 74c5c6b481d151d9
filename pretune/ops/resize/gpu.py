"""The libraries that run resizing on a GPU."""

from functools import partial

from pretune.backends.interface import Libraries
from pretune.backends.kernels.library import OwnKernels
from pretune.ops.resize.kernels import gather
from pretune.schema.plan import KernelPlan

KERNELS = (gather.KERNEL,)
LIBRARIES: Libraries = {KernelPlan: partial(OwnKernels, KERNELS)}
