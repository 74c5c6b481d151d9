"""ONNX models. Needs the `onnx` extra."""

import re
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from msgspec.structs import replace

from pretune.schema.calls import Strided, conv_call, gemm_call
from pretune.schema.conv import Conv
from pretune.schema.cross_entropy import CrossEntropy
from pretune.schema.dtypes import COMMON_FLOATS
from pretune.schema.errors import BadInput
from pretune.schema.norm import Norm
from pretune.schema.pool import Pool
from pretune.schema.problem import Problem
from pretune.schema.resize import Resize
from pretune.schema.tensor import Shape, ceil_div, packed_strides
from pretune.workloads.onnx_shapes import SMALL, fixed_tensors
from pretune.workloads.source import Source
from pretune.workloads.spellings import float_type
from pretune.workloads.tally import Tally, Unreadable, Unsupported

TITLE = "an ONNX model"

MAX_BYTES = 2**31  # protobuf's own limit; larger models keep their weights in other files, which are not read
_NORMS = {f"{kind}Normalization": kind.lower() for kind in ("Batch", "Instance", "Group", "Layer", "RMS")}
_RESIZE_MODES = {  # by ONNX's way to find coordinates, and its way to round them or else its mode
    (b"asymmetric", b"floor"): "nearest",
    (b"tf_half_pixel_for_nn", b"floor"): "nearest_exact",
    (b"half_pixel", b"round_prefer_ceil"): "nearest_exact",
    **dict.fromkeys(((way, b"linear") for way in (b"half_pixel", b"pytorch_half_pixel", b"align_corners")), "linear"),
}


def recognises(source: Source) -> bool:
    # Field 1, the IR version, then the tag of another of ModelProto's fields.
    return bool(re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", source.head))


def read(source: Source, tally: Tally) -> None:
    graph = _Graph(_inferred(source, tally), tally)
    for index, node in enumerate(graph.nodes):
        try:
            if node.op_type not in _OPS or node.domain not in ("", "ai.onnx"):
                raise Unsupported(_why_left_out(node), str(node.op_type))
            tally.add(_OPS[node.op_type](node, graph), str(node.name)[:200])
        except Unsupported as call:
            tally.skip(call.reason, call.kind)
        except Unreadable:
            raise
        except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:  # attributes can hold anything
            tally.bad(f"node {str(node.name)[:200] or index} ({node.op_type})", error)
    tally.divide_by_steps(1)


def _why_left_out(node: Any) -> str:
    if any(attribute.HasField("g") for attribute in node.attribute):
        return "control flow, with all inside it"
    return "pooling that pretune does not tune" if "Pool" in str(node.op_type) else "other ops"


def _inferred(source: Source, tally: Tally) -> Any:
    """The model, with the shapes that ONNX infers."""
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
            if prod(weight.dims) > SMALL:
                weight.CopyFrom(onnx.TensorProto(name=weight.name, dims=weight.dims, data_type=weight.data_type))
        _bind_sizes(model.graph, tally)
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        return onnx.shape_inference.infer_shapes(model, data_prop=True)
    except BadInput:
        raise
    except Exception as error:  # protobuf and onnx's C++ raise unrelated classes
        raise Unreadable(f"{tally.label}: not a sound ONNX model: {str(error)[:300]}") from error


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
        raise Unreadable(f"{tally.label}: the model's inputs have symbolic sizes; add {' '.join(unbound)}")
    for tensor in (*graph.value_info, *graph.output):
        for dim in tensor.type.tensor_type.shape.dim:
            if dim.dim_param in sizes:
                tally.used.add(f"dim {dim.dim_param}")
                dim.dim_value = sizes[dim.dim_param]


class _Graph:
    def __init__(self, model: Any, tally: Tally) -> None:
        self.nodes, self.tally, self._tensors = model.graph.node, tally, fixed_tensors(model)
        self.opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
        self._constants = {each.name: each for each in model.graph.initializer}
        for node in (node for node in self.nodes if node.op_type == "Constant"):
            self._constants |= {name: each.t for name in node.output for each in node.attribute if each.name == "value"}

    def numbers(self, name: str) -> list[float]:
        """Those of a small constant, as they were written before ONNX made them f32. Of any other tensor, none."""
        from onnx.numpy_helper import to_array

        constant = self._constants.get(name)
        if constant is None or constant.data_location or prod(constant.dims) > SMALL:
            return []
        return [float(str(number)) for number in to_array(constant).ravel()]

    def image(self, name: str) -> Shape:
        if len(self.shape(name)) > 5:
            raise Unsupported("calls with more than 3 spatial axes")
        return self.shape(name)

    def shape(self, name: str) -> Shape:
        if name not in self._tensors:
            raise Unsupported("nodes whose shapes depend on data, control flow or ops that ONNX does not know")
        if 0 in self._tensors[name][1]:
            raise Unsupported("calls on empty tensors")
        return self._tensors[name][1]

    def layout(self) -> str:
        return self.tally.layout("assumed that layers on images run channels_first, as ONNX describes them")

    def dtype(self, name: str, op: str) -> str:
        from onnx import TensorProto

        own = float_type(TensorProto.DataType.Name(self._tensors[name][0]))
        return self.tally.math_dtype(self.tally.option("dtype", own), op)

    def common_dtype(self, name: str) -> str:
        """For an op that has no kernels in f64 or FP8."""
        if (dtype := self.dtype(name, "")) not in (*COMMON_FLOATS, "tf32"):
            raise Unsupported("calls with an unsupported dtype", dtype)
        return dtype

    def is_wider(self, name: str, other: str) -> bool:
        from onnx import TensorProto

        return name in self._tensors and self._tensors[name][0] == TensorProto.FLOAT != self._tensors[other][0]


def _attributes(node: Any) -> dict[str, Any]:
    from onnx.helper import get_attribute_value

    return {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}


def _has_third_input(node: Any) -> bool:
    return len(node.input) > 2 and bool(node.input[2])


def _conv(node: Any, graph: _Graph) -> Problem:
    given, input, weight = _attributes(node), graph.shape(node.input[0]), graph.shape(node.input[1])
    axes, is_transposed = len(input) - 2, node.op_type == "ConvTranspose"
    if axes > 3:
        raise Unsupported("convolutions with more than 3 spatial axes")
    stride, dilation = given.get("strides", [1] * axes), given.get("dilations", [1] * axes)
    fields = {"stride": stride, "dilation": dilation, "groups": given.get("group", 1), "bias": _has_third_input(node)}
    fields |= {"dtype": graph.dtype(node.input[0], "conv"), "layout": graph.layout()}
    wide = graph.shape(node.output[0]) if is_transposed else input
    pads, mode = given.get("pads", [0] * 2 * axes), given.get("auto_pad", b"NOTSET")
    padding = list(zip(pads[:axes], pads[axes:], strict=True))
    if mode in (b"SAME_UPPER", b"SAME_LOWER") or "output_shape" in given:
        for axis, (size, taps, step, gap) in enumerate(zip(wide[2:], weight[2:], stride, dilation, strict=True)):
            narrow = input[2 + axis] if is_transposed else ceil_div(size, step)
            extra = given.get("output_padding", [0] * axes)[axis]
            padding[axis] = _split((narrow - 1) * step + gap * (taps - 1) + 1 + extra - size, mode)
    if not is_transposed:
        return conv_call("output", input, weight, padding=padding, **fields)
    # conv_call takes PyTorch's even padding for a transposed layer, and ONNX's may be uneven.
    problem = Conv(direction="backward_data", input=wide, weight=weight, padding=tuple(padding), **fields)
    if problem.output != input:
        raise BadInput(f"no convolution with these attributes maps {list(wide)} to {list(input)}")
    return problem


def _split(padding: int, mode: bytes) -> tuple[int, int]:
    total = max(padding, 0)
    before = total // 2 if mode == b"SAME_UPPER" else total - total // 2
    return before, total - before


def _pool(node: Any, graph: _Graph) -> Problem:
    given, input = _attributes(node), graph.image(node.input[0])
    axes, window, mode = len(input) - 2, given.get("kernel_shape", []), given.get("auto_pad", b"NOTSET")
    if set(given.get("dilations", [1])) != {1}:
        raise Unsupported("dilated pooling calls", node.op_type)
    stride, pads = given.get("strides", [1] * axes), given.get("pads", [0] * 2 * axes)
    padding, same = list(zip(pads[:axes], pads[axes:], strict=True)), mode in (b"SAME_UPPER", b"SAME_LOWER")
    if same:
        sizes = zip(input[2:], window, stride, strict=True)
        padding = [_split(taps - (size % step or step), mode) for size, taps, step in sizes]
    if any(max(ends) > taps // 2 for ends, taps in zip(padding, window, strict=False)):
        raise Unsupported("pooling calls padded by more than half their window", node.op_type)
    return Pool(
        dtype=graph.dtype(node.input[0], Pool.op),
        mode="max" if node.op_type == "MaxPool" else "average",
        input=input,
        window=window,
        stride=stride,
        padding=tuple(padding),
        ceil=bool(given.get("ceil_mode")) and not same,
        count_padding=bool(given.get("count_include_pad")),
        layout=graph.layout(),
    )


def _global_pool(node: Any, graph: _Graph) -> Problem:
    input, mode = graph.image(node.input[0]), "max" if node.op_type == "GlobalMaxPool" else "average"
    return Pool(dtype=graph.dtype(node.input[0], Pool.op), mode=mode, input=input, size=(1,), layout=graph.layout())


def _norm(node: Any, graph: _Graph) -> Problem:
    given, kind, (x, weight, *_) = _attributes(node), _NORMS[node.op_type], node.input
    fields: dict[str, Any]
    if kind in ("layer", "rms"):
        shape, axis = graph.shape(x), given.get("axis", -1)
        fields = {"input": (prod(shape[:axis]), prod(shape[axis:])), "bias": _has_third_input(node)}
        if prod(graph.shape(weight)) != prod(shape[axis:]):
            raise Unsupported("norms whose weight is broadcast", node.op_type)
    else:
        fields = {"input": graph.image(x), "groups": given.get("num_groups"), "layout": graph.layout()}
    training = kind != "batch" or bool(given.get("training_mode")) or len(node.output) > 1
    wide = "f32" if graph.is_wider(weight, x) else None
    return Norm(dtype=graph.common_dtype(x), kind=kind, training=training, weight_dtype=wide, **fields)


def _resize(node: Any, graph: _Graph) -> Problem:
    given, input, output = _attributes(node), graph.image(node.input[0]), graph.shape(node.output[0])
    if len(input) < 3 or output[:2] != input[:2]:
        raise Unsupported("resizing of the batch or the channels")
    old, mode = graph.opset < 11, given.get("mode", b"nearest")
    way = given.get("coordinate_transformation_mode", b"asymmetric" if old else b"half_pixel")
    rounding = given.get("nearest_mode", b"floor" if old else b"round_prefer_floor")
    whole = not any(new % size for size, new in zip(input, output, strict=True))
    if whole and (way, rounding) == (b"half_pixel", b"round_prefer_floor"):  # no coordinate is halfway
        rounding = b"round_prefer_ceil"
    ours = _RESIZE_MODES.get((way, rounding if mode == b"nearest" else mode))
    if not ours or given.get("antialias"):
        raise Unsupported("resizing that is not PyTorch's nearest or linear", node.op_type)
    scales = [each for name in node.input[1 if old else 2 :][:1] for each in graph.numbers(name)]
    by_axis = {
        axis % len(input): each for axis, each in zip(given.get("axes", range(len(input))), scales, strict=False)
    }
    dtype, aligned = graph.common_dtype(node.input[0]), way == b"align_corners"
    problem = Resize(dtype=dtype, mode=ours, input=input, size=output[2:], align_corners=aligned, layout=graph.layout())
    scale = tuple(by_axis.get(axis, 1) for axis in range(2, len(input)))
    scaled = replace(problem, size=(), scale=scale) if scales else problem
    return scaled if scaled.output == output else problem  # ONNX rounds the scale to f32 first


def _cross_entropy(node: Any, graph: _Graph) -> Problem:
    rows, classes, *positions = graph.shape(node.input[0])
    return CrossEntropy(
        dtype=graph.common_dtype(node.input[0]),
        rows=rows,
        classes=classes,
        positions=prod(positions),
        reduction=bytes.decode(_attributes(node).get("reduction", b"mean")),
        weight=_has_third_input(node),
    )


def _packed(*shape: int) -> Strided:
    return Strided(shape, packed_strides(shape))


def _gemm(node: Any, graph: _Graph) -> Problem:
    given = _attributes(node)
    adds = _has_third_input(node) and given.get("beta", 1) != 0
    if given.get("alpha", 1) != 1 or (adds and given.get("beta", 1) != 1):
        raise Unsupported("GEMMs whose alpha or beta is not 1")
    a, b = (
        Strided(matrix.shape[::-1], matrix.strides[::-1]) if given.get(f"trans{name}") else matrix
        for name, matrix in zip("AB", (_packed(*graph.shape(name)) for name in node.input[:2]), strict=True)
    )
    bias = adds and graph.shape(node.input[2]) in ((b.shape[1],), (1, b.shape[1]))
    fields = {"epilogue": "bias" if bias else "none", "accumulate": adds and not bias}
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


_OPS: dict[str, Callable[[Any, _Graph], Problem]] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _conv),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(("GlobalMaxPool", "GlobalAveragePool"), _global_pool),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(_NORMS, _norm),
    "Gemm": _gemm,
    "MatMul": _matmul,
    "SoftmaxCrossEntropyLoss": _cross_entropy,
}
