"""ATen's 2-D and 3-D pooling. PyTorch runs 1-D pooling as 2-D, and every maximum with its indices."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pretune.schema.aten.call import CallBinding, NotServed, TensorMeta, float_dtype
from pretune.schema.calls import looks_channels_last, with_axes
from pretune.schema.errors import BadInput
from pretune.schema.pool import Pool
from pretune.schema.tensor import layout_strides, packed_strides


def maximum(
    axes: int,
    tf32: bool,
    x: TensorMeta,
    window: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[CallBinding]:
    _require_dense(axes, dilation)
    return _posed(axes, x, {"x": (0, x)}, mode="max", window=window, stride=stride, padding=padding, ceil=ceil_mode)


def maximum_backward(axes: int, tf32: bool, grad: TensorMeta, x: TensorMeta, *rest: Any) -> list[CallBinding]:
    window, stride, padding, dilation, ceil_mode, indices = rest
    _require_dense(axes, dilation)
    fields = {"window": window, "stride": stride, "padding": padding, "ceil": ceil_mode}
    return _posed(axes, x, {"y": (0, grad), "indices": (7, indices)}, mode="max", direction="backward", **fields)


def average(axes: int, tf32: bool, x: TensorMeta, *window: Any) -> list[CallBinding]:
    return _posed(axes, x, {"x": (0, x)}, **_average_fields(*window))


def average_backward(axes: int, tf32: bool, grad: TensorMeta, x: TensorMeta, *window: Any) -> list[CallBinding]:
    return _posed(axes, x, {"y": (0, grad)}, direction="backward", **_average_fields(*window))


def _average_fields(
    window: Any, stride: Any = (), padding: Any = 0, ceil: bool = False, count: bool = True, divisor: int | None = None
) -> dict[str, Any]:
    if divisor is not None:
        raise NotServed("averages with a divisor of their own")
    return {
        "mode": "average",
        "window": window,
        "stride": stride,
        "padding": padding,
        "ceil": ceil,
        "count_padding": count,
    }


def _require_dense(axes: int, dilation: Sequence[int]) -> None:
    if list(dilation) not in ([1], [1] * axes):
        raise NotServed("dilated pooling calls")


def _posed(axes: int, x: TensorMeta, read: dict[str, tuple[int, TensorMeta]], **fields: Any) -> list[CallBinding]:
    dtype, unbatched = float_dtype(False, x), len(x.shape) == axes + 1
    if len(x.shape) + unbatched != axes + 2:
        raise BadInput(f"cannot pool {list(x.shape)} over {axes} axes")
    if fields["padding"] in ([], ()):  # a problem takes that for none
        raise BadInput("the padding is an empty list")
    # PyTorch's 3-D average is channels first whatever it is given, and its 3-D maximum has rules of its own unbatched.
    last = not unbatched and looks_channels_last(x.strided) and (axes == 2 or fields["mode"] == "max")
    given = (x, *(tensor for _, tensor in read.values()))
    if axes == 3 and unbatched and any(tuple(each.strides) != packed_strides(each.shape) for each in given):
        raise NotServed("3-D pooling calls on one strided sample")
    layout = "channels_last" if last else "channels_first"
    problem = Pool(dtype=dtype, input=(1,) * unbatched + tuple(x.shape), layout=layout, **fields)
    if axes == 3 and problem.mode == "average" and any(map(int.__gt__, problem.window, problem.input[2:])):
        raise NotServed("3-D averages whose window is larger than their input")
    reads, returns = {}, {}
    for operand in problem.operands():
        shape = with_axes(operand.shape, axes + 2)
        held = TensorMeta(shape[unbatched:], layout_strides(shape, layout)[unbatched:], operand.dtype)
        if operand.role == "out":
            returns[operand.name] = held
            continue
        place, tensor = read[operand.name]
        if (tuple(tensor.shape), tensor.dtype) != (held.shape, held.dtype):
            raise BadInput(
                f"argument {place} is {tensor.dtype} {list(tensor.shape)}, not {held.dtype} {list(held.shape)}"
            )
        reads[operand.name] = (place, held.strides)
    return [CallBinding(problem, reads, returns)]


_FORMS: dict[str, Callable[..., list[CallBinding]]] = {
    "max_pool{}d_with_indices": maximum,
    "max_pool{}d_with_indices_backward": maximum_backward,
    "avg_pool{}d": average,
    "avg_pool{}d_backward": average_backward,
}
OPERATORS: dict[str, Callable[..., list[CallBinding]]] = {
    name.format(axes): partial(pose, axes) for name, pose in _FORMS.items() for axes in (2, 3)
}
