"""From an ATen call, as PyTorch's profiler records it, to the problems that the PyTorch runtime asks for."""

import re
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from pretune.schema.calls import Strided, conv_call, gemm_call, torch_conv_layout
from pretune.schema.dtypes import FP8
from pretune.schema.errors import BadInput
from pretune.schema.problem import Problem
from pretune.schema.tensor import packed_strides
from pretune.workloads.spellings import float_type
from pretune.workloads.tally import Tally, Unsupported

_SCALAR_TYPES = {"5": "f16", "6": "f32", "15": "bf16"}  # c10::ScalarType


class Arguments(msgspec.Struct):
    """One entry per argument in each list. Older releases record no strides, and the oldest no scalars."""

    dims: list[list[int]] = msgspec.field(name="Input Dims")
    types: list[str] = msgspec.field(name="Input type")
    strides: list[list[int]] | None = msgspec.field(name="Input Strides", default=None)
    scalars: list[str] | None = msgspec.field(name="Concrete Inputs", default=None)


class TracedCall(NamedTuple):
    arguments: Arguments
    tally: Tally
    tf32: bool | None  # None where the trace does not tell

    def tensor(self, index: int) -> Strided:
        shape = self.arguments.dims[index]
        if 0 in shape:
            raise Unsupported("calls on empty tensors")
        strides = packed_strides(shape) if self.arguments.strides is None else self.arguments.strides[index]
        if not strides and shape:
            raise Unsupported("calls on sparse or nested tensors")
        if len(strides) != len(shape):
            raise BadInput(f"argument {index} has {len(shape)} sizes and {len(strides)} strides")
        return Strided(shape, strides)

    def present(self, index: int) -> bool:
        return self.arguments.types[index] != ""

    def scalar(self, index: int, default: str = "") -> str:
        scalars = self.arguments.scalars or []
        return (scalars[index] if index < len(scalars) else "") or default

    def numbers(self, index: int) -> list[int]:
        if not self.scalar(index):
            raise Unsupported("convolutions whose stride and padding are not recorded (PyTorch 2.1 and later do)")
        text = self.scalar(index).replace("True", "1").replace("False", "0")
        if not re.fullmatch(r"\[?(-?[0-9]{1,15}(, ?|(?=\]|$)))+\]?", text):
            raise BadInput(f"argument {index}: expected whole numbers, got {text[:40]!r}")
        return [int(number) for number in text.strip("[]").split(",") if number.strip()]

    def dtype(self, index: int, op: str) -> str:
        dtype = float_type(self.arguments.types[index])
        if dtype != "f32" or self.tf32 is None or self.tally.option("tf32") is not None:
            return self.tally.math(dtype, op)
        return "tf32" if self.tf32 else "f32"


def _convolution(call: TracedCall) -> list[Problem]:
    return [conv_call("output", bias=call.present(2), **_layer(call, 0, 3))]


def _convolution_backward(call: TracedCall) -> list[Problem]:
    layer = _layer(call, 1, 4)
    wanted = zip(("grad_input", "grad_weight"), call.numbers(10), strict=False)
    return [conv_call(computes, **layer) for computes, needed in wanted if needed]


def _layer(call: TracedCall, tensors_at: int, window_at: int) -> dict[str, Any]:
    input, weight, dtype = call.tensor(tensors_at), call.tensor(tensors_at + 1), call.dtype(tensors_at, "conv")
    if call.arguments.strides is not None:
        layout = torch_conv_layout(input, weight, dtype)
    elif not (layout := call.tally.option("layout")):
        call.tally.note("the trace has no strides: assumed channels_first (--layout sets it)")
        layout = "channels_first"
    stride, padding, dilation, transposed, output_padding, groups = (call.numbers(window_at + at) for at in range(6))
    window = {"stride": stride, "padding": padding, "dilation": dilation, "output_padding": output_padding}
    shapes = {"input": input.shape, "weight": weight.shape, "transposed": bool(transposed[0]), "groups": groups[0]}
    return window | shapes | {"dtype": dtype, "layout": layout}


def _product(call: TracedCall, at: int, **fields: Any) -> list[Problem]:
    a, b, last = call.tensor(at), call.tensor(at + 1), len(call.arguments.dims) - 1
    has_out = last > at + 1 and call.arguments.dims[last] == [*a.shape[:-1], b.shape[-1]]  # the out= form
    problem = gemm_call(a, b, call.tensor(last) if has_out else None, dtype=call.dtype(at, "gemm"), **fields)
    if call.arguments.strides is None:
        note = "the trace has no strides: assumed packed matrices, and a linear layer's transposed B if there is a bias"
        linear = problem.epilogue.endswith("bias") or problem.dtype in FP8
        problem = replace(problem, **call.tally.assume(note, trans_a=False, trans_b=linear))
    return [problem]


def _mm(call: TracedCall) -> list[Problem]:
    return _product(call, 0, out_dtype="f32" if _SCALAR_TYPES.get(call.scalar(2)) == "f32" else None)


def _addmm(call: TracedCall, activation: str = "") -> list[Problem]:
    if not all(re.fullmatch(r"1\.?0*", call.scalar(index, "1")) for index in (3, 4)):
        raise Unsupported("GEMMs whose alpha or beta is not 1")
    addend, right = call.tensor(0), call.tensor(2)
    if len(right.shape) == 2 and list(addend.shape) == [right.shape[1]] and 1 in (addend.strides[0], addend.shape[0]):
        return _product(call, 1, epilogue=f"{activation}_bias".lstrip("_"))
    return _product(call, 1, accumulate=True, epilogue=activation or "none")


def _addmm_activation(call: TracedCall) -> list[Problem]:
    return _addmm(call, "gelu" if call.scalar(5) == "True" else "relu")


def _scaled_mm(call: TracedCall) -> list[Problem]:
    if prod(call.tensor(2).shape) != 1 or prod(call.tensor(3).shape) != 1:
        raise Unsupported("FP8 calls whose scales are not per tensor")
    if call.scalar(6) not in _SCALAR_TYPES:
        raise Unsupported("calls with an unsupported dtype", "FP8 output")
    fields = {"b_dtype": call.dtype(1, "gemm"), "out_dtype": _SCALAR_TYPES[call.scalar(6)]}
    return _product(call, 0, **fields, epilogue="bias" if call.present(4) else "none")


OPS: dict[str, Callable[[TracedCall], list[Problem]]] = {
    "aten::convolution": _convolution,
    "aten::_convolution": _convolution,  # traced TorchScript starts here
    "aten::convolution_backward": _convolution_backward,
    "aten::mm": _mm,
    "aten::bmm": _mm,
    "aten::addmm": _addmm,
    "aten::addmm_": _addmm,
    "aten::baddbmm": _addmm,
    "aten::_addmm_activation": _addmm_activation,
    "aten::_scaled_mm": _scaled_mm,
}


def problems_of(op: str, recorded: bytes, tally: Tally, tf32: bool | None) -> list[Problem]:
    """`recorded` is the call's arguments as a JSON object."""
    try:
        return OPS[op](TracedCall(msgspec.json.decode(recorded, type=Arguments, strict=False), tally, tf32))
    except msgspec.DecodeError as error:
        raise BadInput(f"{op}: {error}") from error
    except IndexError as error:
        raise BadInput(f"{op}: it has too few arguments or axes") from error
