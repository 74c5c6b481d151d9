"""Attention in one of PyTorch's back ends that compile nothing. Autograd records these calls as it would its own.

Each gives y, laid out as PyTorch's default gives it, and the rows' statistics.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_MASK_ALIGNMENT = 8  # elements


def flash(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    y, stats, *_ = torch._scaled_dot_product_flash_attention(q, k, v, dropout, causal, scale=scale)
    return ordered_like(q, y), stats


def efficient(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    batch, heads, length, _ = q.shape
    training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if (group := heads // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    bias = None if mask is None else as_bias(mask, q.dtype).expand(batch, heads, length, k.shape[2])
    y, stats, *_ = torch._scaled_dot_product_efficient_attention(q, k, v, bias, training, dropout, causal, scale=scale)
    return ordered_like(q, y), stats


CALLS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {"flash": flash, "efficient": efficient}


def once(mask: Tensor) -> Tensor:
    """With one element along each axis that only repeats it."""
    return mask[tuple(slice(None if step else 1) for step in mask.stride()[:-1])] if 0 in mask.stride() else mask


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Additive, and with aligned rows."""
    *outer, last = mask.stride()
    if (
        mask.dtype == dtype
        and last == 1
        and not any(step % _MASK_ALIGNMENT for step in (*outer, mask.storage_offset()))
    ):
        return mask
    mask = once(mask)
    *rows, keys = mask.shape
    bias = mask.new_zeros(*rows, keys + -keys % _MASK_ALIGNMENT, dtype=dtype)[..., :keys]
    return bias.masked_fill_(~mask, float("-inf")) if mask.dtype == torch.bool else bias.copy_(mask)


def ordered_like(q: Tensor, y: Tensor) -> Tensor:
    """Packed, with its axes in the order of q's. A program may take a view of the result."""
    if q.is_contiguous():
        return y.contiguous()
    if y.stride() == q.stride():
        return y
    order = [*sorted(range(3), key=q.stride, reverse=True), 3]
    return y.permute(order).contiguous().permute(*map(order.index, range(4)))
