"""ONNX models. Needs the `onnx` extra."""

import re
from math import prod
from typing import Any

import numpy as np
from msgspec.structs import replace

from pretune.schema.calls import Strided, conv_call, gemm_call
from pretune.schema.conv import Conv
from pretune.schema.errors import BadInput
from pretune.schema.problem import Problem
from pretune.schema.tensor import Shape, packed_strides
from pretune.workloads.source import Source
from pretune.workloads.spellings import float_type
from pretune.workloads.tally import Tally, Unreadable, Unsupported, printable

TITLE = "an ONNX model"

MAX_BYTES = 2**31  # protobuf's own limit; larger models keep their weights in other files, which are not read
_WEIGHT_ELEMENTS = 1024  # a constant larger than this holds no shape


def recognises(source: Source) -> bool:
    # Field 1, the IR version, then the tag of another of ModelProto's fields.
    return bool(re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", source.head))


def read(source: Source, tally: Tally) -> None:
    graph = _Graph(_inferred(source, tally), tally)
    for index, node in enumerate(graph.nodes):
        try:
            if node.op_type not in _OPS or node.domain not in ("", "ai.onnx"):
                branching = any(attribute.HasField("g") for attribute in node.attribute)
                raise Unsupported("control flow, with all inside it" if branching else "other ops", str(node.op_type))
            tally.add(_OPS[node.op_type](node, graph), str(node.name)[:200])
        except Unsupported as call:
            tally.skip(call.reason, call.kind)
        except Unreadable:
            raise
        except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:  # attributes can hold anything
            tally.bad(f"node {str(node.name)[:200] or index} ({node.op_type})", error)
    tally.divide(1)


def _inferred(source: Source, tally: Tally) -> Any:
    """The model's graph, with the shape of every tensor that can be worked out."""
    try:
        import onnx
        import onnx.inliner
    except ImportError as error:
        raise Unreadable(f"{tally.label}: reading an ONNX model needs the `onnx` extra: pip install onnx") from error
    data = bytearray()
    while chunk := source.binary.read(1 << 24):
        data += chunk
        if len(data) > MAX_BYTES:
            raise Unreadable(f"{tally.label}: larger than ONNX's limit of 2 GiB")
    try:
        model = onnx.ModelProto.FromString(memoryview(data))
        del data
        for weight in model.graph.initializer:
            if prod(weight.dims) > _WEIGHT_ELEMENTS:
                weight.CopyFrom(onnx.TensorProto(name=weight.name, dims=weight.dims, data_type=weight.data_type))
        _bind_sizes(model.graph, tally)
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        return onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except BadInput:
        raise
    except Exception as error:  # protobuf and onnx's C++ raise unrelated classes
        raise Unreadable(printable(f"{tally.label}: not a sound ONNX model: {str(error)[:300]}")) from error


def _bind_sizes(graph: Any, tally: Tally) -> None:
    sizes = dict(tally.option("dim"))
    unbound: dict[str, None] = {}
    weights = {weight.name for weight in graph.initializer}
    for tensor in (each for each in graph.input if each.name not in weights):
        for axis, dim in enumerate(tensor.type.tensor_type.shape.dim):
            if dim.dim_value > 0:
                continue
            name = dim.dim_param or f"{tensor.name}:{axis}"
            tally.used.add(f"dim {name}")
            if name not in sizes and axis == 0 and tally.option("batch"):
                sizes[name] = tally.option("batch")
            if name in sizes:
                dim.dim_value = sizes[name]
            else:
                unbound[f"--dim {name}=N"] = None
    if unbound:
        raise Unreadable(printable(f"{tally.label}: the model's inputs have symbolic sizes; add {' '.join(unbound)}"))
    for tensor in (*graph.value_info, *graph.output):
        for dim in tensor.type.tensor_type.shape.dim:
            if dim.dim_param in sizes:
                tally.used.add(f"dim {dim.dim_param}")
                dim.dim_value = sizes[dim.dim_param]


class _Graph:
    def __init__(self, graph: Any, tally: Tally) -> None:
        self.nodes, self.tally = graph.node, tally
        self._tensors: dict[str, tuple[int, Shape]] = {}
        for tensor in (*graph.input, *graph.value_info, *graph.output):
            kind = tensor.type.tensor_type
            if kind.HasField("shape") and all(dim.HasField("dim_value") for dim in kind.shape.dim):
                self._tensors[tensor.name] = (kind.elem_type, tuple(dim.dim_value for dim in kind.shape.dim))
        self._tensors |= {weight.name: (weight.data_type, tuple(weight.dims)) for weight in graph.initializer}

    def shape(self, name: str) -> Shape:
        if name not in self._tensors:
            raise Unsupported("nodes whose shapes ONNX cannot infer (export with fixed sizes)")
        if 0 in self._tensors[name][1]:
            raise Unsupported("calls on empty tensors")
        return self._tensors[name][1]

    def dtype(self, name: str, op: str) -> str:
        from onnx import TensorProto

        own = float_type(TensorProto.DataType.Name(self._tensors[name][0]))
        return self.tally.math(self.tally.option("dtype", own), op)


def _attributes(node: Any) -> dict[str, Any]:
    from onnx.helper import get_attribute_value

    return {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}


def _has_addend(node: Any) -> bool:
    return len(node.input) > 2 and bool(node.input[2])


def _conv(node: Any, graph: _Graph) -> Problem:
    given, input, weight = _attributes(node), graph.shape(node.input[0]), graph.shape(node.input[1])
    axes, is_transposed = len(input) - 2, node.op_type == "ConvTranspose"
    if axes > 3:
        raise Unsupported("convolutions with more than 3 spatial axes")
    stride, dilation = given.get("strides", [1] * axes), given.get("dilations", [1] * axes)
    if not graph.tally.option("layout"):
        graph.tally.note("assumed that convolutions run channels_first, as ONNX describes them (--layout sets it)")
    fields = {"stride": stride, "dilation": dilation, "groups": given.get("group", 1), "bias": _has_addend(node)}
    fields |= {"dtype": graph.dtype(node.input[0], "conv"), "layout": graph.tally.option("layout", "channels_first")}
    wide = graph.shape(node.output[0]) if is_transposed else input
    pads, mode = given.get("pads", [0] * 2 * axes), given.get("auto_pad", b"NOTSET")
    padding = list(zip(pads[:axes], pads[axes:], strict=True))
    if mode in (b"SAME_UPPER", b"SAME_LOWER") or "output_shape" in given:
        for axis, (size, taps, step, gap) in enumerate(zip(wide[2:], weight[2:], stride, dilation, strict=True)):
            narrow = input[2 + axis] if is_transposed else -(-size // step)
            extra = given.get("output_padding", [0] * axes)[axis]
            total = max((narrow - 1) * step + gap * (taps - 1) + 1 + extra - size, 0)
            before = total // 2 if mode == b"SAME_UPPER" else total - total // 2
            padding[axis] = (before, total - before)
    if not is_transposed:
        return conv_call("output", input, weight, padding=padding, **fields)
    # conv_call takes PyTorch's even padding for a transposed layer, and ONNX's may be uneven.
    problem = Conv(direction="backward_data", input=wide, weight=weight, padding=tuple(padding), **fields)
    if problem.output != input:
        raise BadInput(f"no convolution with these attributes maps {list(wide)} to {list(input)}")
    return problem


def _packed(*shape: int) -> Strided:
    return Strided(shape, packed_strides(shape))


def _gemm(node: Any, graph: _Graph) -> Problem:
    given = _attributes(node)
    if given.get("alpha", 1) != 1 or (_has_addend(node) and given.get("beta", 1) != 1):
        raise Unsupported("GEMMs whose alpha or beta is not 1")
    a, b = (
        Strided(matrix.shape[::-1], matrix.strides[::-1]) if given.get(f"trans{name}") else matrix
        for name, matrix in zip("AB", (_packed(*graph.shape(name)) for name in node.input[:2]), strict=True)
    )
    bias = _has_addend(node) and graph.shape(node.input[2]) in ((b.shape[1],), (1, b.shape[1]))
    fields = {"epilogue": "bias" if bias else "none", "accumulate": _has_addend(node) and not bias}
    return gemm_call(a, b, None, dtype=graph.dtype(node.input[0], "gemm"), **fields)


def _matmul(node: Any, graph: _Graph) -> Problem:
    a, b = graph.shape(node.input[0]), graph.shape(node.input[1])
    a, b = (1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b
    if len(b) == 2:  # one matrix for the whole batch: the batch joins m
        left, right = _packed(prod(a[:-1]), a[-1]), _packed(*b)
    else:
        batch = prod(np.broadcast_shapes(a[:-2], b[:-2]))
        left, right = (_packed(batch if prod(shape[:-2]) > 1 else 1, *shape[-2:]) for shape in (a, b))
    problem = gemm_call(left, right, dtype=graph.dtype(node.input[0], "gemm"))
    note = "assumed that MatMul's operands are packed and not transposed, and that it adds no bias"
    return replace(problem, **graph.tally.assume(note, trans_b=False, epilogue="none")) if len(b) == 2 else problem


_OPS = {"Conv": _conv, "ConvTranspose": _conv, "Gemm": _gemm, "MatMul": _matmul}
