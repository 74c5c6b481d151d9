"""The libraries that run attention on a GPU."""

from typing import Any

from pretune.backends.interface import Libraries, Library
from pretune.ops.attention.kernels.loop import AttentionLoop
from pretune.ops.attention.pytorch.library import PyTorchAttention
from pretune.schema.plan import (
    AttentionLoopPlan,
    CudnnAttentionPlan,
    PyTorchPlan,
)


def _cudnn(backend: Any) -> Library[Any]:
    handle = backend.cudnn  # first, since it loads what the frontend needs
    from pretune.ops.attention.cudnn.library import CudnnAttention

    return CudnnAttention(handle, backend.compiler)


LIBRARIES: Libraries = {
    CudnnAttentionPlan: _cudnn,
    PyTorchPlan: lambda backend: PyTorchAttention(backend.index),
    AttentionLoopPlan: lambda backend: AttentionLoop(backend.compiler),
}
