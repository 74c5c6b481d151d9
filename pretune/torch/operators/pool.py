"""ATen's 2-D and 3-D pooling, and its backward."""

from typing import Any

import torch
from torch import Tensor

from pretune.torch.internals import C
from pretune.torch.operators.adapter import Adapter, facts


def _signature(*arguments: Any) -> Any:
    parts = (
        tuple(each) if type(each) is list else facts(each) if hasattr(each, "stride") else each for each in arguments
    )
    return *parts, C._get_deterministic_algorithms()


def _switches(dtype: torch.dtype) -> tuple[bool, ...]:
    return True, C._get_deterministic_algorithms()


def _scattering_switches(dtype: torch.dtype) -> tuple[bool, ...]:
    """In deterministic mode PyTorch refuses a 3-D gradient, or warns of it, and the program should hear so."""
    return not C._get_deterministic_algorithms(), False


def _averages_as_on_a_gpu(x: Tensor, *_: Any) -> bool:
    """The CPU's 3-D average keeps its input's layout and refuses 16-bit types, unlike the GPU's."""
    return bool(x.is_cuda or (x.is_contiguous() and x.itemsize > 2))


_POOL = Adapter(_signature, _switches)
_3D_BACKWARD = _POOL._replace(switches=_scattering_switches)
ADAPTERS = {
    "max_pool2d_with_indices": _POOL,
    "max_pool2d_with_indices_backward": _POOL,
    "avg_pool2d": _POOL,
    "avg_pool2d_backward": _POOL,
    "max_pool3d_with_indices": _POOL,
    "max_pool3d_with_indices_backward": _3D_BACKWARD,
    "avg_pool3d": _POOL._replace(matches_pytorch=_averages_as_on_a_gpu),
    "avg_pool3d_backward": _3D_BACKWARD._replace(matches_pytorch=lambda grad, *rest: _averages_as_on_a_gpu(*rest)),
}
