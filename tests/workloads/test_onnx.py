import io
import sys

import numpy as np
import pytest

from pretune.schema.conv import Conv
from pretune.schema.cross_entropy import CrossEntropy
from pretune.schema.errors import BadInput
from pretune.schema.gemm import Gemm
from pretune.schema.norm import Norm
from pretune.schema.pool import Pool
from pretune.schema.resize import Resize
from tests.support.programs import need_module
from tests.support.workloads import noted, read


def model(op, *shapes, dtype=np.float16, opset=None, **attributes):
    """Relu, so that a shape has to be inferred, then the op, whose other inputs are weights, or their shapes."""
    onnx = need_module("onnx")
    make, kind = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    arrays = (np.zeros(each, dtype) if isinstance(each, tuple) else each for each in shapes[1:])
    weights = [onnx.numpy_helper.from_array(array, f"w{i}") for i, array in enumerate(arrays)]
    nodes = [
        make.make_node("Relu", ["x"], ["r"]),
        make.make_node(op, ["r", *(weight.name for weight in weights)], ["y"], name="layer", **attributes),
    ]
    ends = [make.make_tensor_value_info("x", kind, shapes[0])], [make.make_tensor_value_info("y", kind, None)]
    versions = {"opset_imports": [make.make_opsetid("", opset)]} if opset else {}
    return make.make_model(make.make_graph(nodes, "graph", *ends, weights), **versions).SerializeToString()


X, W = (2, 16, 10, 10), (16, 16, 3, 3)


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "fields"),
    [
        ("Conv", (X, W, (16,)), {"pads": [1, 2, 3, 4]}, {"bias": True, "padding": ((1, 3), (2, 4))}),
        ("Conv", (X, (16, 4, 3, 3)), {"group": 4, "dilations": [2, 1]}, {"groups": 4, "dilation": (2, 1)}),
        ("Conv", (X, W), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}, {"stride": 2, "padding": ((0, 1),) * 2}),
        ("Conv", (X, W), {"auto_pad": "SAME_LOWER", "strides": [2, 2]}, {"stride": 2, "padding": ((1, 0),) * 2}),
        (
            "ConvTranspose",
            (X, W),
            {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]},
            {"direction": "backward_data", "input": (2, 16, 20, 20), "stride": 2, "padding": 1},
        ),
        (
            "ConvTranspose",
            (X, W),
            {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
            {"direction": "backward_data", "input": (2, 16, 20, 20), "stride": 2, "padding": ((0, 1),) * 2},
        ),
    ],
)
def test_convolutions(op, shapes, attributes, fields):
    expected = Conv(**{"dtype": "f16", "input": shapes[0], "weight": shapes[1]} | fields)
    assert read(model(op, *shapes, **attributes)).problems == [expected]


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "fields"),
    [
        ("Gemm", ((6, 14), (10, 14), (10,)), {"transB": 1}, {"trans_b": True, "epilogue": "bias"}),
        ("Gemm", ((14, 6), (14, 10), (6, 10)), {"transA": 1}, {"trans_a": True, "accumulate": True}),
        ("Gemm", ((6, 14), (14, 10), (1,)), {"beta": 0.0}, {}),
        ("MatMul", ((2, 3, 14), (14, 10)), {}, {}),
        ("MatMul", ((2, 4, 6, 14), (2, 4, 14, 10)), {}, {"batch": 8}),
        ("MatMul", ((6, 14), (4, 14, 10)), {}, {"batch": 4, "stride_a": 0}),
    ],
)
def test_products(op, shapes, attributes, fields):
    assert read(model(op, *shapes, **attributes)).problems == [Gemm(dtype="f16", m=6, n=10, k=14, **fields)]


@pytest.mark.parametrize(
    ("op", "attributes", "fields"),
    [
        ("MaxPool", {}, {"stride": 1}),
        ("MaxPool", {"strides": [2, 2], "ceil_mode": 1, "dilations": [1, 1]}, {"stride": 2, "ceil": True}),
        ("MaxPool", {"strides": [2, 2], "auto_pad": "SAME_UPPER"}, {"stride": 2, "padding": ((0, 1),) * 2}),
        ("AveragePool", {"strides": [2, 1], "auto_pad": "SAME_LOWER"}, {"stride": (2, 1), "padding": ((1, 0), 1)}),
        ("AveragePool", {"pads": [1] * 4, "count_include_pad": 1}, {"stride": 1, "padding": 1, "count_padding": True}),
    ],
)
def test_pooling(op, attributes, fields):
    expected = Pool(dtype="f32", mode=op.removesuffix("Pool").lower(), input=X, window=3, **fields)
    assert read(model(op, X, dtype=np.float32, kernel_shape=[3, 3], **attributes)).problems == [expected]


@pytest.mark.parametrize(
    ("op", "attributes", "reason"),
    [
        ("GlobalLpPool", {}, "pooling that pretune does not tune"),
        ("MaxPool", {"kernel_shape": [3, 3], "dilations": [2, 2]}, "dilated pooling"),
        ("MaxPool", {"kernel_shape": [3, 3], "pads": [2] * 4}, "more than half their window"),
    ],
)
def test_pooling_that_is_not_ours_is_named(op, attributes, reason):
    with pytest.raises(BadInput, match=reason):
        read(model(op, X, **attributes))


C, WIDE, NONE = (16,), np.ones(16, "f4"), np.zeros(0, "f4")
FLOOR = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def scales(*values):
    return np.array(values, "f4")


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "kind", "fields"),
    [
        ("GlobalAveragePool", (), {}, Pool, {"mode": "average", "size": 1}),
        ("GlobalMaxPool", (), {}, Pool, {"mode": "max", "size": 1}),
        ("BatchNormalization", [C] * 4, {}, Norm, {"kind": "batch", "training": False}),
        ("BatchNormalization", [WIDE] * 4, {"training_mode": 1}, Norm, {"kind": "batch", "weight_dtype": "f32"}),
        ("InstanceNormalization", (C, C), {}, Norm, {"kind": "instance"}),
        ("GroupNormalization", (C, C), {"num_groups": 4}, Norm, {"kind": "group", "groups": 4}),
        ("LayerNormalization", [(10,)], {}, Norm, {"kind": "layer", "bias": False}),
        ("LayerNormalization", [(10, 10)] * 2, {"axis": 2}, Norm, {"kind": "layer", "input": (32, 100)}),
        ("RMSNormalization", [(10,)], {}, Norm, {"kind": "rms"}),
        ("Resize", (NONE, scales(1, 1, 1.75, 2.35)), FLOOR, Resize, {"mode": "nearest", "scale": (1.75, 2.35)}),
        ("Resize", (NONE, scales(3)), {"axes": [-1]}, Resize, {"mode": "nearest_exact", "scale": (1, 3)}),
        ("Resize", (NONE, NONE, np.array([2, 16, 7, 9])), {"mode": "linear"}, Resize, {"size": (7, 9)}),
        (
            "Resize",
            (NONE, scales(1, 1, 2, 2)),
            {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
            Resize,
            {"scale": 2, "align_corners": True},
        ),
        ("Upsample", [scales(1, 1, 2, 2)], {"opset": 9}, Resize, {"mode": "nearest", "scale": 2}),
    ],
)
def test_norms_resizing_and_global_pooling(op, inputs, attributes, kind, fields):
    expected = kind(**{"dtype": "f16", "input": X} | ({"mode": "linear"} if kind is Resize else {}) | fields)
    assert read(model(op, X, *inputs, **attributes)).problems == [expected]


def test_the_loss():
    data = model("SoftmaxCrossEntropyLoss", X, np.zeros((2, 10, 10), "i8"), C, reduction="sum")
    fields = {"rows": 2, "classes": 16, "positions": 100, "weight": True, "reduction": "sum"}
    assert read(data).problems == [CrossEntropy(dtype="f16", **fields)]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "reason"),
    [
        ("Resize", (NONE, scales(1, 1, 2, 2)), {"mode": "cubic"}, "not PyTorch's nearest or linear"),
        ("Resize", (NONE, scales(1, 1, 0.5, 0.5)), {}, "not PyTorch's nearest or linear"),
        ("Resize", (NONE, scales(1, 1, 0.5, 0.5)), {"mode": "linear", "antialias": 1}, "not PyTorch's"),
        ("Resize", (NONE, scales(1, 2, 2, 1)), FLOOR, "the batch or the channels"),
        ("Upsample", [scales(1, 1, 2, 2)], {"opset": 9, "mode": "linear"}, "not PyTorch's"),
        ("LayerNormalization", [(1,)], {}, "weight is broadcast"),
        ("InstanceNormalization", (C, C), {"dtype": np.float64}, r"unsupported dtype: 1 \(f64 1\)"),
    ],
)
def test_norms_and_resizing_that_are_not_ours_are_named(op, inputs, attributes, reason):
    with pytest.raises(BadInput, match=reason):
        read(model(op, X, *inputs, **attributes))


@pytest.mark.parametrize("opset", [11, 13, 17])
@pytest.mark.filterwarnings("ignore")
def test_shapes_that_the_model_computes_are_worked_out(opset):
    need_module("onnx")
    torch = need_module("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(4 * 9 * 10, 5)

        def forward(self, x):
            x = torch.nn.functional.interpolate(x, size=(x.size(2) * 2, x.size(3) + 4))
            x = self.conv(torch.nn.functional.pad(x, (1, 2, 0, 1), mode="reflect"))
            return self.head(x.view(x.size(0), -1))

    file, names = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    torch.onnx.export(Model(), (torch.ones(1, 3, 5, 5),), file, dynamo=False, opset_version=opset, **names)
    assert read(file.getvalue(), batch=6).problems == [
        Resize(dtype="f32", mode="nearest", input=(6, 3, 5, 5), size=(10, 9)),
        Conv(dtype="tf32", input=(6, 3, 11, 12), weight=(4, 3, 3, 3), bias=True),
        Gemm(dtype="f32", m=6, n=5, k=360, trans_b=True, epilogue="bias"),
    ]


def test_symbolic_sizes_come_from_options():
    data = model("MatMul", ("batch", "tokens", 14), (14, 10), dtype=np.float32)
    with pytest.raises(BadInput, match="add --dim batch=N --dim tokens=N"):
        read(data)
    workload = read(data, batch=2, dim={"tokens": 3}, dtype="bf16", assume={"trans_b": True})
    assert [(item.name, item.problem) for item in workload.items] == [
        ("layer", Gemm(dtype="bf16", m=6, n=10, k=14, trans_b=True))
    ]
    assert noted(workload).endswith("skipped other ops: 1 (Relu 1)")


def test_faults_name_their_cause():
    with pytest.raises(BadInput, match="not a sound ONNX model"):
        read(model("Conv", X, W)[:-100])
    with pytest.raises(BadInput, match=r"node layer \(Conv\): field 'weight'"):
        read(model("Conv", X, (16, 5, 3, 3)))
    with pytest.raises(BadInput, match=r"unsupported dtype: 1 \(INT32 1\)"):
        read(model("MatMul", (6, 14), (14, 10), dtype=np.int32))


def test_without_onnx_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(BadInput, match="pip install onnx"):
        read(b"\x08\x09\x12\x07pytorch")
