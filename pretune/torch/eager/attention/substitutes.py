"""Which of PyTorch's own kernels may take an untuned call in place of cuDNN, which builds a plan for each new size.

No worker has verified these calls. So only the kinds that test_substitutes.py covers are allowed.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from pretune.schema.tensor import MOST_IN_32_BITS, is_apart
from pretune.torch.operators.attention import is_in_usual_order

DTYPES = (torch.float16, torch.bfloat16)
HEAD_SIZES = (32, 40, 64, 80, 96, 128, 256)


def substitute(
    training: bool, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: Any
) -> str | None:
    """The kernel's name. PyTorch has accepted the arguments for cuDNN."""
    (batch, heads, q_len, size), (_, kv_heads, keys, _) = q.shape, k.shape
    if not (
        q.dtype in DTYPES
        and size in HEAD_SIZES
        and k.shape == v.shape == (batch, kv_heads, keys, size)
        and all(map(_is_whole_vectors_apart, (q, k, v)))
        and 0 < batch * heads * q_len * keys <= MOST_IN_32_BITS
        and 0 <= dropout < 1
        and (scale is None or scale > 0)
    ):
        return None
    cuda = torch.backends.cuda
    if mask is None:
        fits = (q_len == keys or not causal) and cuda.can_use_flash_attention(
            cuda.SDPAParams(q, k, v, None, dropout, causal, kv_heads != heads)
        )
        return "flash" if fits else None
    # In training, any other mask or order of q would be copied, and the copy kept for the backward pass.
    takes_mask = mask.dtype == torch.bool or (mask.dtype == q.dtype and not training)
    fits = takes_mask and mask.shape[-1] == keys and kv_heads == heads and not causal
    fits = fits and (is_in_usual_order(q) or not training)
    return (
        "efficient"
        if fits and cuda.can_use_efficient_attention(cuda.SDPAParams(q, k, v, None, dropout, False, False))
        else None
    )


def _is_whole_vectors_apart(tensor: Tensor) -> bool:
    *outer, last = strides = tensor.stride()
    span = sum(map(prod, zip(tensor.shape, strides, strict=True)))
    in_vectors = last == 1 and all(step > 0 and step % 8 == 0 for step in outer)
    return in_vectors and is_apart(tensor.shape, strides) and span <= MOST_IN_32_BITS
