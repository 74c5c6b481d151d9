"""The libraries that run norms on a GPU."""

from functools import partial
from typing import Any

from pretune.backends.interface import Libraries, Library
from pretune.backends.kernels.library import OwnKernels
from pretune.ops.norm.kernels import channels, rows
from pretune.schema.plan import CudnnNormPlan, KernelPlan

KERNELS = (channels.KERNEL, rows.KERNEL)


def _cudnn(backend: Any) -> Library[Any]:
    handle = backend.cudnn  # first, since it loads what the frontend needs
    from pretune.ops.norm.cudnn import CudnnNorms

    return CudnnNorms(handle)


LIBRARIES: Libraries = {KernelPlan: partial(OwnKernels, KERNELS), CudnnNormPlan: _cudnn}
