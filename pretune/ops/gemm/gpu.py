"""The libraries that run matrix products on a GPU."""

from functools import partial
from typing import Any

from pretune.backends.interface import Libraries, Library
from pretune.backends.kernels.library import OwnKernels
from pretune.ops.gemm.kernels import small
from pretune.ops.gemm.kernels.decode import columns, staged
from pretune.schema.plan import (
    CublasLtPlan,
    KernelPlan,
)

KERNELS = (columns.KERNEL, staged.KERNEL, small.KERNEL)


def _cublaslt(backend: Any) -> Library[Any]:
    from pretune.ops.gemm.cublaslt.library import CublasLt

    return CublasLt(backend.target)


LIBRARIES: Libraries = {CublasLtPlan: _cublaslt, KernelPlan: partial(OwnKernels, KERNELS)}
