"""ATen's batch, group, layer and RMS norm, and their backward."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pretune.schema.calls import looks_channels_last
from pretune.schema.operation import scalar_words
from pretune.torch.binding import BoundProblem
from pretune.torch.internals import C, described
from pretune.torch.operators.adapter import Adapter, PyTorchKernel, plain_switches, whole_signature

RMS_EPS = torch.finfo(torch.float32).eps  # that of the type in which PyTorch sums, if none is given


@lru_cache(64)
def _scalars(eps: float, momentum: float = 0.0) -> list[int]:
    return scalar_words((eps, momentum))


def _batch_signature(*arguments: Any) -> Any:
    """Without the momentum, which changes at every step of a cumulative average."""
    return whole_signature(*arguments[:6], arguments[7])


def _serve_batch(bound: list[BoundProblem], pytorchs: PyTorchKernel, arguments: Sequence[Any], _: Any) -> Any:
    x, *_, training, momentum, eps = arguments
    results = bound[0].run(arguments, None, _scalars(eps, momentum))
    return results if results is None or training or x.is_cuda else _without_statistics(bound[0], results[0])


def _serve_cudnn(bound: list[BoundProblem], pytorchs: PyTorchKernel, arguments: Sequence[Any], _: Any) -> Any:
    *_, training, momentum, eps = arguments
    if (results := bound[0].run(arguments, None, _scalars(eps, momentum))) is None:
        return None
    reserve = bound[0].empty((0,), (1,), torch.uint8)
    return *(results if training else _without_statistics(bound[0], results[0])), reserve


def _without_statistics(bound: BoundProblem, y: Tensor) -> tuple[Tensor, ...]:
    return y, bound.empty((0,), (1,), torch.float32), bound.empty((0,), (1,), torch.float32)


def _serve_with_eps(bound: list[BoundProblem], pytorchs: PyTorchKernel, arguments: Sequence[Any], _: Any) -> Any:
    eps = arguments[-1]
    return bound[0].run(arguments, None, _scalars(RMS_EPS if eps is None else eps))


def _serve_backward(bound: list[BoundProblem], pytorchs: PyTorchKernel, arguments: Sequence[Any], _: Any) -> Any:
    """Only a batch norm has an eps, which it needs in evaluation."""
    eps, wanted = arguments[-2:]
    results = bound[0].run(arguments, None, _scalars(eps if type(eps) is float else 0.0))
    if type(results) is not tuple:
        return None if results is None else (results, None, None)[: len(wanted)]
    return (results[0], results[1] if wanted[1] else None, results[-1] if wanted[-1] else None)[: len(wanted)]


def _serve_cudnn_backward(bound: list[BoundProblem], pytorchs: PyTorchKernel, arguments: Sequence[Any], _: Any) -> Any:
    return bound[0].run(arguments, None, _scalars(0.0))


def _has_f32_statistics(x: Tensor, weight: Any, *_: Any) -> bool:
    """On the CPU they have the weight's type."""
    return bool(x.is_cuda or (weight if isinstance(weight, Tensor) else x).dtype is torch.float32)


def _is_batch_as_on_a_gpu(x: Tensor, weight: Tensor | None, *_: Any) -> bool:
    """The CPU keeps x's strides only if it has two or three spatial axes, and both layouts differ."""
    is_last = x.dim() > 2 and looks_channels_last(described(x).strided)
    return _has_f32_statistics(x, weight) and bool(x.is_cuda or not is_last or (x.dim() > 3 and not x.is_contiguous()))


def _needs_no_reserve(x: Tensor, *rest: Any) -> bool:
    """cuDNN's backward pass may have to follow ours, and would read what its forward pass left there."""
    *_, training, _, eps = rest
    return bool(eps >= 0 and not (training and C._get_cudnn_batch_norm_reserve_space_size(x, True)))


def _is_group_as_on_a_gpu(x: Tensor, *_: Any) -> bool:
    return bool(x.is_cuda or x.dim() < 4 or not looks_channels_last(described(x).strided))


_FORWARD = Adapter(whole_signature, plain_switches, _serve_with_eps)
_BACKWARD = Adapter(whole_signature, plain_switches, _serve_backward)
ADAPTERS = {
    "native_batch_norm": Adapter(_batch_signature, plain_switches, _serve_batch, _is_batch_as_on_a_gpu),
    "native_batch_norm_backward": _BACKWARD._replace(matches_pytorch=lambda dy, *rest: _is_batch_as_on_a_gpu(*rest)),
    "cudnn_batch_norm": Adapter(_batch_signature, plain_switches, _serve_cudnn, _needs_no_reserve, gpu_only=True),
    "cudnn_batch_norm_backward": _BACKWARD._replace(serve=_serve_cudnn_backward, gpu_only=True),
    "native_group_norm": _FORWARD._replace(matches_pytorch=_is_group_as_on_a_gpu),
    "native_group_norm_backward": _BACKWARD._replace(matches_pytorch=lambda dy, x, *_: _is_group_as_on_a_gpu(x)),
    "native_layer_norm": _FORWARD._replace(matches_pytorch=_has_f32_statistics),
    "native_layer_norm_backward": _BACKWARD._replace(matches_pytorch=_has_f32_statistics),
    "_fused_rms_norm": _FORWARD._replace(gpu_only=True),
    "_fused_rms_norm_backward": _BACKWARD._replace(gpu_only=True),
}
