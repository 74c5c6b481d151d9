"""The libraries that run attention on a GPU."""

from functools import partial
from typing import Any

from pretune.backends.interface import Libraries, Library
from pretune.backends.kernels.library import OwnKernels
from pretune.ops.attention.kernels import f32
from pretune.ops.attention.kernels.loop import AttentionLoop
from pretune.ops.attention.pytorch.library import PyTorchAttention
from pretune.schema.plan import (
    AttentionLoopPlan,
    CudnnAttentionPlan,
    KernelPlan,
    PyTorchPlan,
)

KERNELS = (f32.KERNEL, f32.LARGE_HEADS)


def _cudnn(backend: Any) -> Library[Any]:
    handle = backend.cudnn  # first, since it loads what the frontend needs
    from pretune.ops.attention.cudnn.library import CudnnAttention

    return CudnnAttention(handle, backend.compiler)


LIBRARIES: Libraries = {
    CudnnAttentionPlan: _cudnn,
    PyTorchPlan: lambda backend: PyTorchAttention(backend.index),
    KernelPlan: partial(OwnKernels, KERNELS),
    AttentionLoopPlan: lambda backend: AttentionLoop(backend.compiler),
}
