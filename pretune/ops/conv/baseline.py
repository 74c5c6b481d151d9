"""A convolution, and what is fused with it, in eager PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pretune.backends.tensors import spellings
from pretune.schema.conv import Conv


def calls(problem: Conv, tensors: dict[str, Tensor]) -> list[Callable[[], Any]]:
    if any(before != after for before, after in problem.padding):
        return []
    return [partial(_call, problem, each) for each in spellings(tensors, max(4, len(problem.input)))]


def _call(problem: Conv, tensors: dict[str, Tensor]) -> Tensor:
    """1-D is lifted to 2-D as PyTorch would, but with no copy of an input that is channels last."""
    x, w, y, lift = tensors["x"], tensors["w"], tensors["y"], len(problem.stride) == 1
    stride, dilation = [1] * lift + list(problem.stride), [1] * lift + list(problem.dilation)
    padding = [0] * lift + [before for before, _ in problem.padding]
    window = (stride, padding, dilation, False, [0] * len(stride), problem.groups)
    if problem.direction == "forward":
        value = torch.convolution(x, w, tensors.get("bias"), *window)
    elif problem.fused:  # a transposed layer
        axes = zip(x.shape[2:], w.shape[2:], stride, padding, dilation, strict=True)
        rest = [(size + 2 * pad - gap * (taps - 1) - 1) % step for size, taps, step, pad, gap in axes]
        value = torch.convolution(y, w, tensors.get("bias"), stride, padding, dilation, True, rest, problem.groups)
    else:
        of_filter = problem.direction == "backward_filter"
        value = torch.ops.aten.convolution_backward(y, x, w, None, *window, [not of_filter, of_filter, False])[
            of_filter
        ]
    if problem.accumulate:
        return tensors[problem.result.name].add_(value)
    if problem.residual == "before_activation":
        value += tensors["residual"]
    match problem.activation:
        case "leaky_relu":
            functional.leaky_relu_(value, problem.negative_slope)
        case "swish":
            functional.silu(value, inplace=True)
        case "relu" | "sigmoid":
            getattr(value, f"{problem.activation}_")()
    return value.add_(tensors["residual"]) if problem.residual == "after_activation" else value
