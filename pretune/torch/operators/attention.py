"""aten::scaled_dot_product_attention. `training` is added to its arguments, and `eager/attention` serves it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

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


def _is_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *rest: Any, **named: Any) -> bool:
    """Spelled out in products, attention has second derivatives and another layout, and is served as those."""
    if mask is not None and mask.requires_grad:
        return False
    choice = pytorchs_choice(q, k, v, mask, *rest, **named)
    return bool(choice != SDPBackend.MATH and (choice != SDPBackend.EFFICIENT_ATTENTION or is_in_usual_order(q)))


def is_in_usual_order(q: Tensor) -> bool:
    """As [batch, length, heads, size]. The memory-efficient kernel's result always is, and a plan's follows q."""
    strides = [q.stride(axis) for axis in (0, 2, 1) if q.shape[axis] > 1]
    return strides == sorted(strides, reverse=True)


ADAPTERS = {
    NAME: Adapter(
        signature, lambda dtype: (is_ours_to_choose(), False), matches_pytorch=_is_fused, plans_each_size=True
    )
}
