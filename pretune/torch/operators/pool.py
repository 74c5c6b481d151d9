"""ATen's 2-D and 3-D pooling, adaptive too, and its backward."""

from typing import Any

from torch import Tensor

from pretune.torch.operators.adapter import Adapter, plain_switches, scattering_switches, whole_signature


def _averages_as_on_a_gpu(x: Tensor, *_: Any) -> bool:
    """The CPU's 3-D average keeps its input's layout and refuses 16-bit types, unlike the GPU's."""
    return bool(x.is_cuda or (x.is_contiguous() and x.itemsize > 2))


_POOL = Adapter(whole_signature, plain_switches)
_SCATTERING = _POOL._replace(switches=scattering_switches)
_3D_AVERAGE = _POOL._replace(matches_pytorch=_averages_as_on_a_gpu)
_3D_AVERAGE_BACKWARD = _SCATTERING._replace(matches_pytorch=lambda grad, *rest: _averages_as_on_a_gpu(*rest))
ADAPTERS = {
    "max_pool2d_with_indices": _POOL,
    "max_pool2d_with_indices_backward": _POOL,
    "avg_pool2d": _POOL,
    "avg_pool2d_backward": _POOL,
    "max_pool3d_with_indices": _POOL,
    "max_pool3d_with_indices_backward": _SCATTERING,
    "avg_pool3d": _3D_AVERAGE,
    "avg_pool3d_backward": _3D_AVERAGE_BACKWARD,
    "adaptive_max_pool2d": _POOL,
    "adaptive_max_pool2d_backward": _SCATTERING,
    "_adaptive_avg_pool2d": _POOL,
    "_adaptive_avg_pool2d_backward": _SCATTERING,
    "adaptive_max_pool3d": _POOL,
    "adaptive_max_pool3d_backward": _SCATTERING,
    "_adaptive_avg_pool3d": _3D_AVERAGE,
    "_adaptive_avg_pool3d_backward": _3D_AVERAGE_BACKWARD,
}
