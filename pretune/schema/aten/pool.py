"""ATen's 2-D and 3-D pooling, adaptive too. PyTorch runs 1-D pooling as 2-D, and every maximum with its indices."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pretune.schema.aten.call import CallBinding, NotServed, TensorMeta, bind, float_dtype
from pretune.schema.calls import looks_channels_last, with_axes
from pretune.schema.errors import BadInput
from pretune.schema.pool import Pool
from pretune.schema.tensor import Operand, layout_strides, packed_strides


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


def adaptive(mode: str, axes: int, tf32: bool, x: TensorMeta, size: Sequence[int]) -> list[CallBinding]:
    if len(size) != axes:
        raise BadInput(f"expected {axes} sizes, got {list(size)}")
    if 0 in size:
        raise NotServed("calls on empty tensors")
    return _posed(axes, x, {"x": (0, x)}, mode=mode, size=tuple(size))


def adaptive_backward(
    mode: str, axes: int, tf32: bool, grad: TensorMeta, x: TensorMeta, indices: TensorMeta | None = None
) -> list[CallBinding]:
    float_dtype(False, grad, x)
    read = {"y": (0, grad), "indices": (2, indices)} if indices else {"y": (0, grad)}
    return _posed(axes, x, read, mode=mode, direction="backward", size=grad.shape[-axes:])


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
    if fields.get("padding") in ([], ()):  # a problem takes that for none
        raise BadInput("the padding is an empty list")
    # In 3-D, PyTorch keeps channels last only for a maximum with a window, which has rules of its own unbatched.
    is_windowed_maximum = fields["mode"] == "max" and "window" in fields
    last = not unbatched and looks_channels_last(x.strided) and (axes == 2 or is_windowed_maximum)
    given = (x, *(tensor for _, tensor in read.values()))
    if axes == 3 and unbatched and any(tuple(each.strides) != packed_strides(each.shape) for each in given):
        raise NotServed("3-D pooling calls on one strided sample")
    layout = "channels_last" if last else "channels_first"
    problem = Pool(dtype=dtype, input=(1,) * unbatched + tuple(x.shape), layout=layout, **fields)
    if axes == 3 and problem.mode == "average" and any(map(int.__gt__, problem.window, problem.input[2:])):
        raise NotServed("3-D averages whose window is larger than their input")

    def held(operand: Operand) -> TensorMeta:
        shape = with_axes(operand.shape, axes + 2)
        return TensorMeta(shape[unbatched:], layout_strides(shape, layout)[unbatched:], operand.dtype)

    return bind(problem, read, held)


_FORMS: dict[str, Callable[..., list[CallBinding]]] = {
    "max_pool{}d_with_indices": maximum,
    "max_pool{}d_with_indices_backward": maximum_backward,
    "avg_pool{}d": average,
    "avg_pool{}d_backward": average_backward,
    "adaptive_max_pool{}d": partial(adaptive, "max"),
    "adaptive_max_pool{}d_backward": partial(adaptive_backward, "max"),
    "_adaptive_avg_pool{}d": partial(adaptive, "average"),
    "_adaptive_avg_pool{}d_backward": partial(adaptive_backward, "average"),
}
OPERATORS: dict[str, Callable[..., list[CallBinding]]] = {
    name.format(axes): partial(pose, axes) for name, pose in _FORMS.items() for axes in (2, 3)
}
