"""ATen's norms, as a GPU runs them. An instance norm comes as a batch norm of one sample."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

from pretune.schema.aten.call import CallBinding, NotServed, TensorMeta, bind, float_dtype, packed, within_limits
from pretune.schema.calls import looks_channels_last
from pretune.schema.errors import BadInput
from pretune.schema.norm import Norm
from pretune.schema.tensor import LAYOUTS, Operand, Shape, layout_strides, packed_strides

Given = dict[str, tuple[int, Any]]  # by operand, the argument's place and the argument, which may be None

_VECTORS = ("weight", "bias", "running_mean", "running_var")


def batch(tf32: bool, *arguments: Any, is_cudnn: bool = False) -> list[CallBinding]:
    given, training = _named("x weight bias running_mean running_var", arguments), arguments[5]
    x, _, _, running_mean, running_var, *_ = arguments
    if (running_mean is None) != (running_var is None):
        raise BadInput("it needs both running statistics or neither")
    layout = _dense_layout(x)
    strides = layout_strides(x.shape, _suggested_layout(x)) if is_cudnn else x.strides
    if is_cudnn:
        _check_for_cudnn(given, strides, "weight", "bias")
    fields = {"kind": "batch", "training": training, "running": running_mean is not None, "layout": layout}
    return _posed(given, strides, x.shape[1:2], x.shape[1:2], input=x.shape, **fields)


def batch_backward(tf32: bool, *arguments: Any) -> list[CallBinding]:
    given = _named("dy x weight running_mean running_var mean rstd", arguments)
    x, (training, _, wanted) = arguments[1], arguments[7:]
    layout = _dense_layout(x) if len(x.shape) > 3 else LAYOUTS[0]
    if not training and not x.lies_as(packed_strides(x.shape)):
        raise NotServed("gradients of a batch norm in evaluation, which PyTorch makes channels first")
    fields = {"kind": "batch", "training": training, "layout": layout, "input": x.shape}
    return _posed(given, layout_strides(x.shape, layout), x.shape[1:2], x.shape[1:2], wanted, **fields)


def cudnn_batch_backward(tf32: bool, *arguments: Any) -> list[CallBinding]:
    given, x = _named("x dy weight running_mean running_var mean rstd", arguments), arguments[0]
    fields = {"kind": "batch", "layout": _dense_layout(x), "input": x.shape}
    strides = layout_strides(x.shape, _suggested_layout(x))
    _check_for_cudnn(given, strides, "weight", "mean", "rstd")
    return _posed(given, strides, x.shape[1:2], x.shape[1:2], [True] * 3, **fields)


def group(tf32: bool, *arguments: Any) -> list[CallBinding]:
    return _by_groups(_named("x weight bias", arguments), *arguments[3:7])


def group_backward(tf32: bool, *arguments: Any) -> list[CallBinding]:
    return _by_groups(_named("dy x mean rstd weight", arguments), *arguments[5:])


def layer(tf32: bool, *arguments: Any) -> list[CallBinding]:
    return _by_rows("layer", _named("x _ weight bias", arguments), arguments[1])


def layer_backward(tf32: bool, *arguments: Any) -> list[CallBinding]:
    if arguments[7][2] and arguments[6] is None:
        raise BadInput("it asks for the gradient of a bias that it does not have")
    return _by_rows("layer", _named("dy x _ mean rstd weight bias", arguments), arguments[2], arguments[7])


def rms(tf32: bool, *arguments: Any) -> list[CallBinding]:
    return _by_rows("rms", _named("x _ weight", arguments), arguments[1])


def rms_backward(tf32: bool, *arguments: Any) -> list[CallBinding]:
    return _by_rows("rms", _named("dy x _ rstd weight", arguments), arguments[2], [*arguments[5], False])


def _named(names: str, arguments: Sequence[Any]) -> Given:
    return {name: (place, arguments[place]) for place, name in enumerate(names.split()) if name != "_"}


def _dense_layout(x: TensorMeta) -> str:
    if len(x.shape) < 2:
        raise BadInput(f"{list(x.shape)} has no channels")
    for layout in LAYOUTS:
        if x.lies_as(layout_strides(x.shape, layout)):
            return layout
    raise NotServed("batch norms of strided tensors")


def _suggested_layout(x: TensorMeta) -> str:
    return LAYOUTS[len(x.shape) > 3 and looks_channels_last(x.strided)]


def _check_for_cudnn(given: Given, strides: Shape, *needed: str) -> None:
    x, vectors = given["x"][1], [tensor for name, (_, tensor) in given.items() if name not in ("x", "dy")]
    is_packed = x.lies_as(strides) and all(each.lies_as(packed_strides(each.shape)) for each in filter(None, vectors))
    if not (is_packed and x.dtype != "bf16" and all(given[name][1] for name in needed)):
        raise NotServed("batch norms that cuDNN does not take")
    float_dtype(False, packed((), "f32"), *filter(None, vectors))


def _by_groups(
    given: Given, samples: int, channels: int, pixels: int, groups: int, wanted: Sequence[bool] | None = None
) -> list[CallBinding]:
    x = given["x"][1]
    if (*x.shape[:2], prod(x.shape[2:])) != (samples, channels, pixels):
        raise NotServed("group norms of another shape than their input's")
    if not all(each.lies_as(packed_strides(each.shape)) for _, each in given.values() if each):
        raise NotServed("group norms of strided tensors")
    fields = {"kind": "group", "groups": groups, "input": x.shape}
    return _posed(given, packed_strides(x.shape), (channels,), (samples, groups), wanted, **fields)


def _by_rows(kind: str, given: Given, row: Sequence[int], wanted: Sequence[bool] | None = None) -> list[CallBinding]:
    shape = tuple(given["x"][1].shape)
    if not row or shape[-len(row) :] != tuple(row):
        raise BadInput(f"{list(shape)} does not end in {list(row)}")
    rows = shape[: -len(row)]
    statistics = (*rows, *[1] * len(row))
    return _posed(
        given, packed_strides(shape), tuple(row), statistics, wanted, kind=kind, input=(prod(rows), prod(row))
    )


def _posed(
    given: Given, strides: Shape, vector: Shape, statistics: Shape, wanted: Sequence[bool] | None = None, **fields: Any
) -> list[CallBinding]:
    """`strides` are the result's, and `wanted` says of x, the weight and the bias which get a gradient."""
    tensors = {name: tensor for name, (_, tensor) in given.items() if tensor is not None}
    x, vectors = tensors["x"], [tensors[name] for name in _VECTORS if name in tensors]
    dtype = float_dtype(False, x, *vectors * (fields["kind"] != "batch"))
    fields |= {"weight": "weight" in tensors, "bias": "bias" in tensors}
    if vectors and float_dtype(False, *vectors) != dtype:
        fields["weight_dtype"] = vectors[0].dtype
    if any(tuple(each.shape) != vector for each in vectors):
        raise NotServed("norms whose weights have another shape than usual")
    if wanted is not None:
        if not wanted[0] or (any(wanted[1:]) and not fields["weight"]):
            raise NotServed("norms' gradients that leave out the input or the weight")
        fields |= {"direction": "backward", "bias": bool(wanted[2]), "frozen": not any(wanted[1:])}

    def held(operand: Operand) -> TensorMeta:
        if operand.name in ("x", "y", "dx", "dy"):
            return TensorMeta(tuple(x.shape), tuple(strides), dtype)
        return packed(statistics if operand.name in ("mean", "rstd") else vector, operand.dtype)

    return bind(within_limits(Norm, dtype=dtype, **fields), given, held)


OPERATORS: dict[str, Callable[..., list[CallBinding]]] = {
    "native_batch_norm": batch,
    "native_batch_norm_backward": batch_backward,
    "cudnn_batch_norm": partial(batch, is_cudnn=True),
    "cudnn_batch_norm_backward": cudnn_batch_backward,
    "native_group_norm": group,
    "native_group_norm_backward": group_backward,
    "native_layer_norm": layer,
    "native_layer_norm_backward": layer_backward,
    "_fused_rms_norm": rms,
    "_fused_rms_norm_backward": rms_backward,
}
