"""The libraries that run convolutions on a GPU."""

from functools import partial
from typing import Any

from pretune.backends.interface import Libraries, Library
from pretune.backends.kernels.library import OwnKernels
from pretune.ops.conv.kernels.depthwise.filter_gradient import KERNEL as DEPTHWISE_FILTER
from pretune.ops.conv.kernels.depthwise.forward import KERNEL as DEPTHWISE
from pretune.ops.conv.kernels.depthwise.tall_filter_gradient import KERNEL as DEPTHWISE_TALL_FILTER
from pretune.ops.conv.kernels.depthwise_rows.filter_gradient import KERNEL as ROWS_FILTER
from pretune.ops.conv.kernels.depthwise_rows.forward import KERNEL as ROWS
from pretune.ops.conv.kernels.depthwise_tiles import KERNEL as TILES
from pretune.ops.conv.kernels.direct import KERNEL as DIRECT
from pretune.ops.conv.kernels.halo.filter_gradient import KERNEL as HALO_FILTER
from pretune.ops.conv.kernels.halo.forward import KERNEL as HALO
from pretune.ops.conv.kernels.implicit import KERNEL as IMPLICIT
from pretune.ops.conv.kernels.thin.filter_gradient import KERNEL as THIN_FILTER
from pretune.ops.conv.kernels.thin.forward import KERNEL as THIN
from pretune.schema.plan import (
    CudnnPlan,
    KernelPlan,
)

KERNELS = (
    DEPTHWISE,
    DEPTHWISE_TALL_FILTER,
    DEPTHWISE_FILTER,
    ROWS,
    ROWS_FILTER,
    HALO,
    HALO_FILTER,
    THIN,
    THIN_FILTER,
    DIRECT,
    TILES,
    IMPLICIT,
)


def _cudnn(backend: Any) -> Library[Any]:
    handle = backend.cudnn  # first, since it loads what the frontend needs
    from pretune.ops.conv.cudnn.library import Cudnn

    return Cudnn(handle, backend.target)


LIBRARIES: Libraries = {CudnnPlan: _cudnn, KernelPlan: partial(OwnKernels, KERNELS)}
