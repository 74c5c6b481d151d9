"""The libraries that run norms on a GPU."""

from functools import partial

from pretune.backends.interface import Libraries
from pretune.backends.kernels.library import OwnKernels
from pretune.ops.norm.kernels import channels, rows
from pretune.schema.plan import KernelPlan

KERNELS = (channels.KERNEL, rows.KERNEL)
LIBRARIES: Libraries = {KernelPlan: partial(OwnKernels, KERNELS)}
