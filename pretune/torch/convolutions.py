"""aten::convolution and aten::convolution_backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pretune.schema.calls import Strided, conv_call, torch_conv_layout
from pretune.schema.dtypes import FLOATS
from pretune.schema.record import Policy
from pretune.schema.tensor import layout_strides
from pretune.torch.binding import Adapter, BoundProblem, strided
from pretune.torch.internals import DTYPES, C, conv_switches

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


def _site(computes: str, x: Tensor, w: Tensor, inputs: list[Tensor], window: Sequence[Any]) -> list[BoundProblem]:
    stride, padding, dilation, transposed, output_padding, groups = window
    enabled, deterministic, tf32 = conv_switches(x.dtype)
    dtype = "tf32" if tf32 else DTYPES.get(x.dtype)
    if (
        not enabled
        or dtype not in FLOATS
        or any(tensor.dtype != x.dtype for tensor in (w, *inputs))
        or x.dim() != w.dim()
    ):
        return []
    layout = torch_conv_layout(strided(x), strided(w), dtype)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    problem = conv_call(
        computes, x.shape, w.shape, transposed=transposed, output_padding=output_padding,
        dtype=dtype, layout=layout, bias=len(inputs) == 3, **geometry,
    )  # fmt: skip
    first, second, result, *bias = problem.operands()
    if transposed and computes == "grad_weight":
        inputs.reverse()
    if any(tensor.shape != operand.shape for tensor, operand in zip(inputs, (first, second, *bias), strict=True)):
        return []
    # The problem's layout may be the other one where both are the same bytes; the result's strides may not.
    returned = Strided(result.shape, layout_strides(result.shape, layout))
    return [BoundProblem(problem, Policy(deterministic=deterministic), inputs, returned)]


def _on_cudnn(x: Tensor, w: Tensor, bias: Tensor | None, window: Sequence[Any]) -> bool:
    """Where PyTorch uses a kernel of its own, the heuristic's time says nothing of what a plan would gain."""
    backend = C._select_conv_backend(x, w, bias, *window)  # raises for a call that PyTorch would refuse
    if x.is_cuda and backend.name not in ("Cudnn", "CudnnTranspose"):
        return False
    lifted = (x.contiguous().unsqueeze(2), w.unsqueeze(2)) if x.dim() == 3 else (x, w)
    first: bool = C._conv_determine_backend_memory_format(*lifted, backend) == torch.contiguous_format
    return first == (torch_conv_layout(strided(x), strided(w), DTYPES[x.dtype]) == "channels_first")


def _forward_inputs(x: Tensor, w: Tensor, bias: Tensor | None) -> list[Tensor]:
    return [x, w] if bias is None else [x, w, bias]


def _backward_sites(grad: Tensor, x: Tensor, w: Tensor, bias_sizes: Any, *rest: Any) -> list[BoundProblem]:
    *window, mask = rest
    wanted = [("grad_input", [grad, w])] * mask[0] + [("grad_weight", [x, grad])] * mask[1]
    sites = [site for computes, inputs in wanted for site in _site(computes, x, w, inputs, window)]
    return sites if len(sites) == len(wanted) else []


def _serve_backward(
    sites: list[BoundProblem], original: Callable[..., Any], keys: Any, grad: Tensor, x: Tensor, w: Tensor, *rest: Any
) -> Any:
    transposed, (wants_data, wants_weight, wants_bias) = rest[4], rest[7]
    if sites[0].relaid:
        grad = sites[0].laid_out(0 if wants_data or transposed else 1, grad)  # once, and not for each gradient
    data = sites[0].run([grad, w]) if wants_data else None
    weight = sites[-1].run([grad, x] if transposed else [x, grad]) if wants_weight else None
    if data is None and weight is None:
        return None
    if wants_data and data is None:
        data = original(keys, grad, x, w, *rest[:7], [True, False, False])[0]
    elif wants_weight and weight is None:
        weight = original(keys, grad, x, w, *rest[:7], [False, True, False])[1]
    return data, weight, grad.sum((0, *range(2, grad.dim()))) if wants_bias else None


ADAPTERS = {
    "convolution": Adapter(
        _signature,
        lambda x, w, bias, *window: _site("output", x, w, _forward_inputs(x, w, bias), window),
        lambda sites, original, keys, x, w, bias, *window: sites[0].run([x, w] if bias is None else [x, w, bias]),
        lambda x, w, bias, *window: _on_cudnn(x, w, bias, window),
    ),
    "convolution_backward": Adapter(
        lambda grad, x, w, bias_sizes, *rest: _signature(x, w, grad, *rest),
        _backward_sites,
        _serve_backward,
        lambda grad, x, w, bias_sizes, *rest: _on_cudnn(x, w, None, rest[:6]),
    ),
}
