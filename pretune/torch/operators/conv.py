"""aten::convolution and aten::convolution_backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pretune.schema.calls import torch_conv_layout
from pretune.torch.binding import BoundProblem
from pretune.torch.internals import DTYPES, C, conv_switches, described
from pretune.torch.operators.adapter import Adapter, PyTorchKernel

# `window` stands for the operators' stride, padding, dilation, transposed, output_padding and groups.


def _signature(
    x: Tensor,
    w: Tensor,
    other: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    mask: Any = (),
) -> Any:
    dtype = x.dtype
    return (
        x.shape, x.stride(), dtype, x.get_device(), w.shape, w.stride(), w.dtype, w.get_device(),
        None if other is None else (other.shape, other.stride(), other.dtype, other.get_device()),
        *stride, None, *padding, None, *dilation, None, transposed, *output_padding, None, groups, *mask,
        conv_switches(dtype),
    )  # fmt: skip


def _has_our_layout(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any, **named: Any) -> bool:
    backend = C._select_conv_backend(x, w, bias, *window)  # raises for a call that PyTorch would refuse
    lifted = (x.contiguous().unsqueeze(2), w.unsqueeze(2)) if x.dim() == 3 else (x, w)
    first: bool = C._conv_determine_backend_memory_format(*lifted, backend) == torch.contiguous_format
    ours = torch_conv_layout(described(x).strided, described(w).strided, DTYPES[x.dtype])
    return first == (ours == "channels_first")


def _serve_backward(bound: list[BoundProblem], pytorchs: PyTorchKernel, arguments: Sequence[Any], _: Any) -> Any:
    grad, *rest, (wants_data, wants_weight, wants_bias) = arguments
    if bound[0].relaid:
        grad = bound[0].laid_out(0, grad)  # once, and not for each gradient
        arguments = (grad, *rest)
    data = bound[0].run(arguments) if wants_data else None
    weight = bound[-1].run(arguments) if wants_weight else None
    if data is None and weight is None:
        return None
    if wants_data and data is None:
        data = pytorchs(grad, *rest, [True, False, False])[0]
    elif wants_weight and weight is None:
        weight = pytorchs(grad, *rest, [False, True, False])[1]
    return data, weight, grad.sum((0, *range(2, grad.dim()))) if wants_bias else None


ADAPTERS = {
    "convolution": Adapter(_signature, conv_switches, matches_pytorch=_has_our_layout, plans_each_size=True),
    "convolution_backward": Adapter(
        lambda grad, x, w, bias_sizes, *rest: _signature(x, w, grad, *rest),
        conv_switches,
        _serve_backward,
        lambda grad, x, w, bias_sizes, *rest: _has_our_layout(x, w, None, *rest[:6]),
        plans_each_size=True,
    ),
}
