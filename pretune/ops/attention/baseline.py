"""Attention in eager PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pretune.schema.attention import Attention


def calls(problem: Attention, tensors: dict[str, Tensor]) -> list[Callable[[], Any]]:
    axes = (None,) * problem.extra_axes
    inputs = [tensors[name][axes].detach().requires_grad_(problem.training) for name in "qkv"]
    mask = tensors["mask"].view(torch.bool) if problem.mask == "bool" else tensors.get("mask")
    named = {"scale": problem.scale, "enable_gqa": problem.kv_heads is not None}
    dy = tensors["dy"][axes] if problem.training else None

    def call() -> tuple[Tensor, ...]:
        y = torch.nn.functional.scaled_dot_product_attention(
            *inputs, mask, problem.dropout or 0.0, problem.causal, **named
        )
        return y.detach(), *(torch.autograd.grad(y, inputs, dy) if problem.training else ())

    return [call]
