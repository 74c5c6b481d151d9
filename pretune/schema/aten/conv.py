"""aten::convolution and its backward. `window` is stride, padding, dilation, transposed, output_padding and groups."""

from collections.abc import Callable, Sequence
from typing import Any

from pretune.schema.aten.call import CallBinding, TensorMeta, float_dtype
from pretune.schema.calls import conv_call, torch_conv_layout
from pretune.schema.errors import BadInput
from pretune.schema.tensor import layout_strides


def convolution(tf32: bool, x: TensorMeta, w: TensorMeta, bias: TensorMeta | None, *window: Any) -> list[CallBinding]:
    return [_posed("output", tf32, x, w, [(0, x), (1, w), *([(2, bias)] if bias else [])], window)]


def convolution_backward(
    tf32: bool, grad: TensorMeta, x: TensorMeta, w: TensorMeta, bias_sizes: Any, *rest: Any
) -> list[CallBinding]:
    *window, (wants_data, wants_weight, _) = rest
    transposed = window[3]
    sources = {"grad_input": [(0, grad), (2, w)], "grad_weight": [(1, x), (0, grad)][:: -1 if transposed else 1]}
    wanted = ["grad_input"] * wants_data + ["grad_weight"] * wants_weight
    return [_posed(computes, tf32, x, w, sources[computes], window) for computes in wanted]


def _posed(
    computes: str, tf32: bool, x: TensorMeta, w: TensorMeta, read: list[tuple[int, TensorMeta]], window: Sequence[Any]
) -> CallBinding:
    stride, padding, dilation, transposed, output_padding, groups = window
    dtype = float_dtype(tf32, x, w, *(tensor for _, tensor in read))
    if not 3 <= len(x.shape) == len(w.shape):
        raise BadInput(f"cannot convolve {list(x.shape)} with {list(w.shape)}")
    layout = torch_conv_layout(x.strided, w.strided, dtype)
    problem = conv_call(
        computes, x.shape, w.shape, transposed=transposed, output_padding=output_padding, stride=stride,
        padding=padding, dilation=dilation, groups=groups, dtype=dtype, layout=layout, bias=len(read) == 3,
    )  # fmt: skip
    first, second, result, *bias = problem.operands()
    reads = {}
    for operand, (place, tensor) in zip((first, second, *bias), read, strict=True):
        if tuple(tensor.shape) != operand.shape:
            raise BadInput(f"argument {place} has shape {list(tensor.shape)}, not {list(operand.shape)}")
        reads[operand.name] = (place, operand.strides)
    # The problem's layout may be the other one where both are the same bytes; the result's strides may not.
    return CallBinding(
        problem, reads, {result.name: TensorMeta(result.shape, layout_strides(result.shape, layout), x.dtype)}
    )


OPERATORS: dict[str, Callable[..., list[CallBinding]]] = {
    "convolution": convolution,
    "convolution_backward": convolution_backward,
}
