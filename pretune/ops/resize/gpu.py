"""The libraries that run resizing on a GPU."""

from functools import partial

from pretune.backends.interface import Libraries
from pretune.backends.kernels.library import OwnKernels
from pretune.backends.triton import strips
from pretune.ops.resize.kernels import gather
from pretune.schema.plan import KernelPlan

KERNELS = (strips.KERNEL, gather.KERNEL)
LIBRARIES: Libraries = {KernelPlan: partial(OwnKernels, KERNELS)}
