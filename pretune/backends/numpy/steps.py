"""The steps of a rewrite on host memory."""

import ctypes
from collections.abc import Sequence
from math import pi, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretune.backends.steps import PIECES, Access, Copy, Finish, Split, Sum
from pretune.schema.dtypes import numpy_dtype
from pretune.schema.tensor import Operand

Array = NDArray[Any]


def view(pointer: int, operand: Operand) -> Array:
    dtype = numpy_dtype(operand.dtype)
    memory: Any = (ctypes.c_byte * operand.nbytes).from_address(pointer)
    return np.ndarray(operand.shape, dtype, memory, strides=[stride * dtype.itemsize for stride in operand.strides])


def flat_view(pointer: int, dtype: str, elements: int) -> Array:
    return view(pointer, Operand("", dtype, (elements,), (1,)))


def working_copy(pointer: int, operand: Operand) -> Array:
    """The values in the type that arithmetic is done in."""
    wide = {"f64": np.float64, "i64": np.int64}.get(operand.dtype, np.float32)
    return view(pointer, operand).astype(wide, order="C")


def locate(access: Access, counters: Sequence[Array]) -> tuple[Array, Array]:
    """The offsets that these counters give, and which of them are in bounds. Both have the counters' full shape."""
    offsets: Any = 0
    inside: Any = True
    for axis in access.axes:
        terms = (weight * counter for weight, counter in zip(axis.at.weights, counters, strict=True) if weight)
        position, remainder = np.divmod(sum(terms, axis.at.shift), axis.at.divisor)
        offsets = offsets + position * axis.stride
        inside = inside & (position >= 0) & (position < axis.extent) & (remainder == 0)
    shape = np.broadcast_shapes(*(counter.shape for counter in counters))
    return np.broadcast_to(offsets, shape), np.broadcast_to(inside, shape)


def read(pointer: int, access: Access, counters: Sequence[Array]) -> Array:
    offsets, inside = locate(access, counters)
    offsets = np.where(inside, offsets, 0)
    values: Array = flat_view(pointer, access.dtype, int(offsets.max()) + 1)[offsets.ravel()].reshape(offsets.shape)
    values[~inside] = 0
    return values


def copy(step: Copy, pointers: Sequence[int]) -> None:
    counters = np.indices(step.extents, sparse=True)
    offsets, inside = locate(step.target, counters)
    offsets = offsets[inside]
    target = flat_view(pointers[1], step.target.dtype, int(offsets.max()) + 1)
    target[offsets] = read(pointers[0], step.source, counters)[inside]


def finish(step: Finish, pointers: Sequence[int]) -> None:
    places = dict(zip(step.operands, zip(pointers, step.operands.values(), strict=True), strict=True))
    value = working_copy(*places["source"])
    if step.scale_a:
        value *= view(*places["scale_a"]) * view(*places["scale_b"])
    for addend in ("before", "bias"):
        if addend in places:
            value += working_copy(*places[addend])
    if step.activation == "drelu":
        value = np.where(np.unpackbits(view(*places["aux"]), -1, value.shape[-1], bitorder="little"), value, 0)
    elif step.activation == "dgelu":
        value *= gelu_slope(working_copy(*places["aux"]))
    else:
        if step.aux and step.activation == "relu":
            bits = np.packbits(value > 0, axis=-1, bitorder="little")
            view(*places["aux"])[..., : bits.shape[-1]] = bits
        elif step.aux:
            view(*places["aux"])[...] = value
        value = activate(value, step.activation, step.negative_slope)
    if step.after:
        value += working_copy(*places["after"])
    view(*places["target"])[...] = value


def sum_rows(step: Sum, pointers: Sequence[int]) -> None:
    view(pointers[1], step.target)[...] = working_copy(pointers[0], step.source).sum(axis=1)


def pieces(step: Split, pointers: Sequence[int]) -> None:
    value, target = view(pointers[0] + 4 * step.start, step.source), view(pointers[1], step.target)
    high = np.where(np.isnan(value), value, (value.view(np.uint32) & 0xFFFF0000).view(np.float32))
    finite, rest = (np.where(np.isfinite(value), each, 0) for each in (high, value - high))
    middle = rest.astype(target.dtype).astype(np.float32)
    by_name = dict(zip(PIECES, (high, finite, middle, rest - middle), strict=True))
    target[...] = 0
    target[:, :, : value.shape[1], : value.shape[2]] = np.stack([by_name[piece] for piece in step.blocks], 1)


def activate(value: Array, activation: str, negative_slope: float) -> Array:
    match activation:
        case "relu":
            value = np.maximum(value, 0)
        case "leaky_relu":
            value = np.where(value < 0, value * negative_slope, value)
        case "sigmoid":
            value = np.exp(-np.logaddexp(0, -value))
        case "swish":
            value = value * activate(value, "sigmoid", 0)
        case "gelu":
            value = value * (1 + _gelu_tanh(value)) / 2
    return value


def gelu_slope(value: Array) -> Array:
    tanh = _gelu_tanh(value)
    slope: Array = (1 + tanh) / 2 + value * (1 - tanh**2) * sqrt(2 / pi) * (1 + 3 * 0.044715 * value**2) / 2
    return slope


def _gelu_tanh(value: Array) -> Array:
    tanh: Array = np.tanh(sqrt(2 / pi) * (value + 0.044715 * value * value * value))
    return tanh
