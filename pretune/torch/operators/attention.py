"""aten::scaled_dot_product_attention. `training` is added to its arguments, and `eager/attention` serves it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from pretune.ops.attention.pytorch.calls import once
from pretune.schema.aten.attention import NAME
from pretune.torch.internals import C
from pretune.torch.operators.adapter import Adapter

# PyTorch starts with the first order, and on some GPUs changes to the second at its first choice.
_FIRST_ORDER, _CUDNN_FIRST = (
    [int(getattr(SDPBackend, name)) for name in names.split()]
    for names in ("FLASH_ATTENTION EFFICIENT_ATTENTION MATH", "CUDNN_ATTENTION FLASH_ATTENTION EFFICIENT_ATTENTION")
)
_usual_order = _FIRST_ORDER


def is_ours_to_choose() -> bool:
    """A program that chooses among back ends has its way. So has deterministic mode, in which PyTorch avoids cuDNN."""
    global _usual_order
    fused = C._get_cudnn_sdp_enabled() and C._get_flash_sdp_enabled() and C._get_mem_efficient_sdp_enabled()
    if not (fused and C._get_math_sdp_enabled() and C._get_overrideable_sdp_enabled()):
        return False
    order = C._get_sdp_priority_order()[:3]
    if order == _CUDNN_FIRST and torch.cuda.is_initialized():
        _usual_order = order
    return order == _usual_order and not C._get_deterministic_algorithms()


def signature(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Any, ...]:
    """It ends with whether the call is one of training."""
    if C.is_grad_enabled():
        training = q.requires_grad or k.requires_grad or v.requires_grad
    else:  # inside an autograd.Function, such as reentrant checkpointing, which repeats the call with gradients
        training = not (C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return (
        q.shape, q.stride(), q.dtype, q.get_device(), k.shape, k.stride(), k.dtype, k.get_device(),
        v.shape, v.stride(), v.dtype, v.get_device(),
        mask is None or (mask.shape, mask.stride(), mask.dtype, mask.get_device(), mask.requires_grad),
        dropout, causal, scale, enable_gqa, training or dropout > 0,
    )  # fmt: skip


def pytorchs_choice(*arguments: Any, training: bool = False, **named: Any) -> Any:
    choice = SDPBackend(torch._fused_sdp_choice(*arguments, **named))
    is_ours_to_choose()  # it may just have changed the order
    return choice


def _matches_pytorch(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *rest: Any, extra_axes: bool = False, **named: Any
) -> bool:
    """Whether a plan's result can be laid out and differentiated as PyTorch's own is."""
    if extra_axes or (mask is not None and mask.requires_grad):
        return extra_axes
    choice = pytorchs_choice(q, k, v, mask, *rest, **named)
    if choice == SDPBackend.MATH:
        return lacks_only_shape(q, k, v, mask, *rest)
    return bool(choice != SDPBackend.EFFICIENT_ATTENTION or is_in_usual_order(q))


def lacks_only_shape(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0, *_: Any) -> bool:
    """Of a call that PyTorch spells out in products: whether that is for its extra axes, or its grouped heads in f32,
    and a fused kernel gives the same. One drops other weights, and differs where a mask adds huge negative values."""
    if dropout or q.dtype == torch.float64 or (mask is not None and mask.dtype != torch.bool):
        return False
    if not (4 <= q.dim() == k.dim() == v.dim() and q.shape[:-3] == k.shape[:-3] == v.shape[:-3]):
        return False
    outer = () if mask is None else mask.shape[-4::-1]
    if len(outer) > q.dim() - 3 or any(size not in (1, q.size(-4 - axis)) for axis, size in enumerate(outer)):
        return False
    return bool(q.dim() > 4 or (q.dtype == torch.float32 and q.size(1) != k.size(1)))


def in_four_axes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Any, ...]:
    """With the axes before the heads joined. Where that takes a copy of q, k or v, so do PyTorch's products."""
    if mask is not None and mask.dim() > 3:
        mask = once(mask)
        mask = mask.expand(*q.shape[:-3], -1, -1, -1).flatten(0, -4)
    return q.flatten(0, -4), k.flatten(0, -4), v.flatten(0, -4), mask


def is_in_usual_order(q: Tensor) -> bool:
    """As [batch, length, heads, size]. The memory-efficient kernel's result always is, and a plan's follows q."""
    strides = [q.stride(axis) for axis in (0, 2, 1) if q.shape[axis] > 1]
    return strides == sorted(strides, reverse=True)


ADAPTERS = {
    NAME: Adapter(
        signature, lambda dtype: (is_ours_to_choose(), False), matches_pytorch=_matches_pytorch, plans_each_size=True
    )
}
