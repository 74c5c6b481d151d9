"""PyTorch's own samples give PyTorch's values, strides, dtypes and errors, with a plan served for every problem."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product

import pytest
import torch

from pretune.ops.gemm.cpu import ALGORITHMS
from pretune.schema.aten import ATEN
from pretune.schema.aten.resize import operator_name
from pretune.torch.eager.layers.gates import _GATED_FUNCTIONAL
from tests.support.opinfo import check, check_part
from tests.support.opinfo_cases import Case, Sample, Source

F = "nn.functional."
QUICK_CASES = 32  # of a source's varied ones, on the cpu target
FP8 = {"dtypes": ("f32",), "gpu_only": True, "aligned": True}  # the dtype is the scales'
WIDE = ("f32", "f64")  # in a narrow type, rounding flips a ReLU and with it a gradient
RESIZING = {"nearest": ("nearest",), "nearest_exact": ("nearest-exact",), "linear": ("linear", "bilinear", "trilinear")}
AXES = (1, 2, 3)
NARROW = {"dtypes": ("f32", "bf16", "f16"), "most": 8}
NORM = NARROW | {"compound": True}


def both(*operators):
    return " ".join(f"{name} {name}_backward" for name in operators)


def cudnn_batch_norm(x, running_mean, running_var, *_, **options):
    """With the weights that PyTorch needs to choose cuDNN."""
    weight = torch.linspace(0.5, 2, x.shape[1], dtype=x.dtype, device=x.device)
    options |= {"weight": weight, "bias": weight - 1}
    return batch_norm(x, running_mean, running_var, **options)


def batch_norm(x, running_mean, running_var, *rest, **options):
    """The running statistics take no gradient."""
    running = [each if each is None else each.detach() for each in (running_mean, running_var)]
    return torch.nn.functional.batch_norm(x, *running, *rest, **options)


def addmm_relu(c, a, b, beta=1, alpha=1, **out):
    return torch._addmm_activation(c, a, b, **out)


def addmm_gelu(c, a, b, beta=1, alpha=1, **out):
    return torch._addmm_activation(c, a, b, use_gelu=True, **out)


def scaled_mm(*arguments, out_dtype=None, **out):
    return torch._scaled_mm(*arguments, out_dtype=torch.bfloat16, **out)


def scaled_mm_v2(a, b, scale_a, scale_b, out_dtype=None, **out):
    scales = [scale_a], [0], [0], [scale_b], [0], [0]  # one for each tensor, and not swizzled
    return torch._scaled_mm_v2(a, b, *scales, None, torch.bfloat16, **out)


def as_a_layer(name, order, *arguments, **named):
    """Call the function's gate as a layer does: with every argument, in order."""
    defaults = {"padding": 0, "output_padding": 0, "dilation": 1, "groups": 1, "momentum": 0.1, "eps": 1e-5}
    defaults |= {"ceil_mode": False, "training": False, "use_input_stats": True, "count_include_pad": True}
    given = defaults | dict(zip(order.split(), arguments, strict=False)) | named | {"return_indices": False}
    given["stride"] = given.get("stride") or given.get("kernel_size", 1)
    given |= {key: given[key].detach() for key in ("running_mean", "running_var") if given.get(key) is not None}
    values, gate = [given.get(key) for key in order.split()], getattr(_GATED_FUNCTIONAL, name)
    if name.startswith("max"):
        return gate(*values[:-2], ceil_mode=values[-2], return_indices=False)
    return gate(*values)


def gated(name, order, serves, **options):
    return Source(F + name, serves, call=partial(as_a_layer, name, f"input {order}"), gated=True, **options)


CONVOLVING, POOLING = "weight bias stride padding", "kernel_size stride padding"
GATED = [
    gated("linear", "weight bias", "addmm mm", plain=18),
    *(gated(f"conv{axes}d", f"{CONVOLVING} dilation groups", both("convolution"), plain=8) for axes in AXES),
    *(gated(f"conv_transpose{axes}d", f"{CONVOLVING} output_padding groups dilation", both("convolution"))
      for axes in AXES),
    *(gated(f"max_pool{axes}d", f"{POOLING} dilation ceil_mode return_indices", both(f"max_pool{axes}d_with_indices"),
            plain=10, alike=16) for axes in (2, 3)),
    *(gated(f"avg_pool{axes}d", f"{POOLING} ceil_mode count_include_pad divisor_override", both(f"avg_pool{axes}d"),
            plain=8) for axes in (2, 3)),
    gated("batch_norm", "running_mean running_var weight bias training momentum eps", both("native_batch_norm"),
          plain=8, **NORM),
    gated("instance_norm", "running_mean running_var weight bias use_input_stats momentum eps",
          both("native_batch_norm"), **NORM),
    gated("layer_norm", "normalized_shape weight bias eps", both("native_layer_norm"), **NORM),
    gated("group_norm", "num_groups weight bias eps", both("native_group_norm"), **NORM),
    gated("rms_norm", "normalized_shape weight eps", both("_fused_rms_norm"), gpu_only=True, **NORM),
]  # fmt: skip
SOURCES = [
    Source(F + "scaled_dot_product_attention", "scaled_dot_product_attention", 6, ("bf16", "f16", "f32"),
           plain=13, aligned=True, compound=True, own_gradients=True),
    Source(F + "conv1d", "convolution convolution_backward"),
    Source(F + "conv2d", "convolution convolution_backward", 4),
    Source(F + "conv3d", "convolution convolution_backward", 2),
    Source(F + "conv_transpose1d", "convolution convolution_backward"),
    Source(F + "conv_transpose2d", "convolution convolution_backward", 2),
    Source(F + "conv_transpose3d", "convolution convolution_backward"),
    Source(F + "max_pool1d", "max_pool2d_with_indices max_pool2d_with_indices_backward", 5, alike=36),
    Source(F + "max_pool2d", "max_pool2d_with_indices max_pool2d_with_indices_backward", 10, plain=10, alike=24),
    Source(F + "max_pool3d", "max_pool3d_with_indices max_pool3d_with_indices_backward", 4, plain=10, alike=16),
    Source(F + "avg_pool1d", "avg_pool2d avg_pool2d_backward"),
    Source(F + "avg_pool2d", "avg_pool2d avg_pool2d_backward", plain=8),
    Source(F + "avg_pool3d", "avg_pool3d avg_pool3d_backward", plain=8),
    *(Source(F + f"adaptive_max_pool{axes}d", both(f"adaptive_max_pool{max(axes, 2)}d"), **NARROW) for axes in AXES),
    *(Source(F + f"adaptive_avg_pool{axes}d", both(f"_adaptive_avg_pool{max(axes, 2)}d"), **NARROW) for axes in AXES),
    Source(F + "batch_norm", both("native_batch_norm"), call=batch_norm, plain=8, **NORM),
    Source(F + "instance_norm", **NORM),
    Source(F + "group_norm", both("native_group_norm"), **NORM),
    Source(F + "layer_norm", both("native_layer_norm"), **NORM),
    Source(F + "rms_norm", both("_fused_rms_norm"), gpu_only=True, **NORM),
    Source(F + "batch_norm", both("cudnn_batch_norm"), call=cudnn_batch_norm, gpu_only=True, plain=12,
           dtypes=("f32",), most=4, compound=True),
    *(Source(F + "interpolate", both(*(operator_name(mode, axes) for axes in AXES)), variants=variants, plain=12,
             **NARROW) for mode, variants in RESIZING.items()),
    Source(F + "cross_entropy", "cross_entropy_loss", plain=8, **NORM),
    *(Source(f"nn.{name}", **NORM) for name in ("BatchNorm2d", "InstanceNorm1d", "GroupNorm", "LayerNorm")),
    Source("mm", "mm mm.out"),
    Source("bmm", "bmm bmm.out"),
    Source("addmm", "addmm addmm.out addmm_", 3, plain=12),
    Source("baddbmm", "baddbmm baddbmm.out", 2, plain=6),
    Source("addmm", "_addmm_activation _addmm_activation.out", call=addmm_relu),
    Source("addmm", "_addmm_activation", call=addmm_gelu, gpu_only=True),
    Source("torch._scaled_mm", "_scaled_mm _scaled_mm.out", call=scaled_mm, **FP8),
    Source("torch._scaled_mm", "_scaled_mm_v2 _scaled_mm_v2.out", call=scaled_mm_v2, **FP8),
    Source("matmul", parts=2),
    Source("einsum"),
    Source(F + "linear", "addmm mm", 2, plain=18),
    Source("nn.Linear", "addmm mm"),
    *(Source(f"nn.Conv{kind}{axes}d", "convolution") for kind in ("", "Transpose") for axes in (1, 2, 3)),
    *(Source(f"nn.{kind}Pool{axes}d") for kind in ("Max", "Avg") for axes in (1, 2, 3)),
    Source("nn.MultiheadAttention", "mm", dtypes=WIDE, compound=True, own_gradients=True),
    Source("nn.TransformerEncoderLayer", "mm", dtypes=WIDE, compound=True, own_gradients=True),
    *(source._replace(most=6) for source in GATED),
]  # fmt: skip


def parts():
    for source in SOURCES:
        for part in () if source.gpu_only else (0, 1):
            yield pytest.param("cpu", source, part, id=f"cpu-{source.label}-{part}")
    for source in SOURCES:
        for part in range(source.parts + 1):
            yield pytest.param("cuda", source, part, id=f"gpu-{source.label}-{part}", marks=pytest.mark.gpu)


@pytest.fixture(scope="module")
def child():
    """One process serves test after test, since the samples are slow to import."""
    started = cache(lambda: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))

    def run(*call):
        try:
            return started().submit(*call).result()
        except Exception:
            started().shutdown()
            started.cache_clear()
            raise

    yield run
    started().shutdown()


def test_every_gate_has_samples():
    gates = {name for name, value in vars(_GATED_FUNCTIONAL).items() if callable(value) and name[0] != "_"}
    assert {source.name.removeprefix(F) for source in GATED} == gates


def test_every_operator_is_one_that_some_samples_must_have_served():
    assert {name for source in SOURCES for name in source.serves.split()} == ATEN.keys()


@pytest.mark.parametrize(("dtype", "factor"), [("f64", 1 + 1e-10), ("f32", 1.001), ("tf32", 1.03), ("bf16", 1.1)])
def test_each_case_with_a_slightly_wrong_plan_is_reported_with_it(monkeypatch, dtype, factor):
    for name, right in ALGORITHMS.items():
        monkeypatch.setitem(ALGORITHMS, name, lambda *given, right=right: right(*given) * factor)
    samples = [Sample("ours", {"inference": torch.mm}, (torch.rand(m, 8), torch.rand(8, 8)), {}) for m in (4, 5)]
    report = check("cpu", Source("mm"), [Case(sample, "inference", dtype) for sample in samples])
    assert len(report.mismatches) == 2 and all("is off by" in it and "NumPy" in it for it in report.mismatches)
    assert sum(note.startswith("rejected") for note in report.notes) == 2


@pytest.mark.parametrize("axes", [2, 3])
def test_pooling_refuses_the_lists_that_pytorch_does(axes):
    x, lists = torch.randn(2, 3, *[4] * axes), [[1] * length for length in range(5)]
    calls = [(f"avg_pool{axes}d", padding) for padding in lists]
    calls += [(f"max_pool{axes}d_with_indices", *each) for each in product(lists, lists)]
    samples = [Sample(op, {"inference": getattr(torch.ops.aten, op)}, (x, [2], [], *rest), {}) for op, *rest in calls]
    report = check("cpu", Source("pool"), [Case(sample, "inference", "f32") for sample in samples])
    assert not report.mismatches and report.served.total() == 2 + 4


def test_a_product_that_overwrites_its_own_factor_is_left_to_pytorch():
    calls = [
        lambda a, b: torch.mm(a, b, out=a),
        lambda a, b: torch.mm(a, b, out=b),
        lambda a, b: torch.addmm(b[0], a, a, out=b),
        lambda a, b: a.addmm_(a, b),
        lambda a, b: a.addmm_(b, b),
    ]
    samples = [Sample("ours", {"inference": call}, (torch.randn(4, 4), torch.randn(4, 4)), {}) for call in calls]
    report = check("cpu", Source("mm"), [Case(sample, "inference", "f32") for sample in samples])
    assert not report.mismatches and report.served == {"addmm_": 1}


@pytest.mark.slow
@pytest.mark.parametrize(("device", "source", "part"), list(parts()))
def test_pytorchs_own_samples(child, device, source, part):
    report = child(check_part, device, source, part, dict(os.environ), QUICK_CASES if device == "cpu" else None)
    print(*report.notes, sep="\n")
    unserved = [f"{name} was never served" for name in source.serves.split() if not (part or report.served[name])]
    if faults := unserved + report.mismatches:
        pytest.fail("\n".join(faults), pytrace=False)
