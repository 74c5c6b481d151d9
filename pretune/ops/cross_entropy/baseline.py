"""Cross entropy in eager PyTorch."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pretune.schema.cross_entropy import CrossEntropy


def calls(problem: CrossEntropy, tensors: dict[str, Tensor]) -> list[Callable[[], Any]]:
    """The backward pass runs on what one forward pass has saved. An f32 loss on 16-bit logits is autocast's."""
    logits, target = tensors["logits"].squeeze(2).detach(), tensors["target"].squeeze(1)
    smoothing = problem.scalars["label_smoothing"] * problem.smoothing

    def forward() -> Tensor:
        with torch.autocast(logits.device.type, logits.dtype, True) if problem.loss_dtype else torch.enable_grad():
            return torch.nn.functional.cross_entropy(
                logits, target, tensors.get("weight"), reduction=problem.reduction, label_smoothing=smoothing
            )

    if problem.direction == "forward":
        return [forward]
    logits.requires_grad_()
    loss = cache(forward)
    return [lambda: torch.autograd.grad(loss(), logits, tensors["dloss"].view(loss().shape), retain_graph=True)]
