"""A plan in place of attention that PyTorch would spell out in products. Its result keeps what those allow: it is
contiguous, has second derivatives, and may be changed in place, as may its inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pretune.ops.attention.pytorch.calls import as_bias
from pretune.torch.internals import C, gemm_switches
from pretune.torch.operators.attention import in_four_axes


def as_if_spelled_out(
    kernel: Callable[..., Tensor | None],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor | None:
    """The kernel's y, or None if PyTorch has to make the call."""
    if q.dtype == torch.float32 and gemm_switches(q.dtype)[2]:
        return None  # with TF32 the products are faster than those that the plan has beaten
    shape, (*inputs, mask) = (*q.shape[:-1], v.shape[-1]), in_four_axes(q, k, v, mask)
    is_recorded = C.is_grad_enabled() and any(each.requires_grad for each in inputs)
    if is_recorded:
        inputs = [each.new_empty_strided(each.shape, each.stride()).copy_(each) for each in inputs]
    if (y := kernel(*inputs, mask, dropout, causal, scale)) is None:
        return None
    if is_recorded:
        bias = None if mask is None else as_bias(mask, q.dtype)
        y = _TwiceDifferentiable.apply(y, bias, causal, scale, *inputs)
    return y.contiguous().view(shape)


class _TwiceDifferentiable(torch.autograd.Function):  # type: ignore[misc]
    """A copy of y. Its gradient goes on to the kernel's backward pass, unless autograd is recording that pass too."""

    @staticmethod
    def forward(context: Any, y: Tensor, bias: Tensor | None, causal: bool, scale: Any, *inputs: Tensor) -> Tensor:
        context.causal, context.scale = causal, scale
        context.save_for_backward(bias, *inputs)
        return y.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Any:
        if not C.is_grad_enabled():
            return dy, *[None] * 6
        bias, *inputs = context.saved_tensors
        with torch.autocast(dy.device.type, enabled=False):
            y, _ = torch._scaled_dot_product_attention_math(
                *inputs, bias, is_causal=context.causal, scale=context.scale, enable_gqa=True
            )
            found = iter(torch.autograd.grad(y, [each for each in inputs if each.requires_grad], dy, create_graph=True))
        return *[None] * 4, *(next(found) if each.requires_grad else None for each in inputs)
