"""The libraries that run pooling on a GPU."""

from functools import partial

from pretune.backends.interface import Libraries
from pretune.backends.kernels.library import OwnKernels
from pretune.backends.triton import strips
from pretune.ops.pool.cudnn import CudnnPooling
from pretune.ops.pool.kernels import any_window, windows
from pretune.schema.plan import (
    CudnnPoolPlan,
    KernelPlan,
)

KERNELS = (windows.KERNEL, strips.KERNEL, any_window.KERNEL, any_window.LOOP)
LIBRARIES: Libraries = {KernelPlan: partial(OwnKernels, KERNELS), CudnnPoolPlan: lambda backend: CudnnPooling()}
