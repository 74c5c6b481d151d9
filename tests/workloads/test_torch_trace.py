import json

import pytest
from msgspec.structs import replace

from pretune.schema.conv import Conv
from pretune.schema.errors import BadInput
from pretune.schema.gemm import Gemm
from pretune.schema.pool import Pool
from tests.support.programs import need_module
from tests.support.workloads import counts, noted, read

X, W = ([2, 4, 9, 9], [324, 1, 36, 4]), ([8, 4, 3, 3], [36, 1, 12, 4])
WINDOW = ("[2, 2]", "[1, 1]", "[1, 1]", "False", "[0, 0]", "1")
LAYER = {"input": X[0], "weight": W[0], "stride": 2, "padding": 1, "layout": "channels_last"}
A, B, BIAS = ([6, 14], [14, 1]), ([14, 10], [1, 14]), ([10], [1])
LINEAR = {"m": 6, "n": 10, "k": 14, "trans_b": True}
FP8_LINEAR = Gemm(dtype="e4m3", out_dtype="f16", m=6, n=16, k=32, trans_b=True)
POOL = {"dtype": "f16", "input": X[0], "window": 3, "stride": 2, "padding": 1, "layout": "channels_last"}


def op(name, *arguments, dtype="c10::Half", ts=None, dur=5, tid=1, **more):
    """An argument is a tensor's (sizes, strides), a scalar's text, or None."""
    tensors = [each if isinstance(each, tuple) else ([], []) for each in arguments]
    args = {
        "Input Dims": [sizes for sizes, _ in tensors],
        "Input Strides": [strides for _, strides in tensors],
        "Input type": [dtype if isinstance(each, tuple) else "Scalar" if each else "" for each in arguments],
        "Concrete Inputs": [each if isinstance(each, str) else "" for each in arguments],
    }
    event = {"ph": "X", "cat": "cpu_op", "name": f"aten::{name}", "tid": tid, "dur": dur, "args": args | more}
    return event if ts is None else event | {"ts": ts}


def scaled(scale=([], []), fast="False"):
    event = op("_scaled_mm", ([6, 32], [32, 1]), ([32, 16], [1, 32]), scale, scale, None, None, "5", fast)
    event["args"]["Input type"][:4] = ["c10::Float8_e4m3fn"] * 2 + ["float"] * 2
    return event


def scaled_by_recipe(recipe):
    rows, columns = ([[6, 1]], [[1, 1]]), ([[1, 16]], [[16, 1]])
    factors = ([6, 32], [32, 1]), ([32, 16], [1, 32])
    event = op("_scaled_mm_v2", *factors, rows, recipe, "[]", columns, recipe, "[]", None, "15", "[]", "False")
    types = event["args"]["Input type"]
    types[0] = types[1] = "c10::Float8_e4m3fn"
    types[2] = types[5] = "TensorList"
    return event


def launched(kernel, ts, correlation, call="cudaLaunchKernel", **more):
    args = {"correlation": correlation, "External id": correlation} | more
    return [
        {"ph": "X", "cat": "cuda_runtime", "name": call, "tid": 1, "ts": ts, "dur": 1, "args": args},
        {"ph": "X", "cat": "kernel", "name": kernel, "tid": 7, "ts": ts + 500, "dur": 1, "args": args},
    ]


def trace(*events, without=()):
    for event in events:
        for key in without:
            event["args"].pop(key, None)
    lines = (json.dumps({"ts": 10 * place} | event) for place, event in enumerate(events))
    return '{"schemaVersion": 1, "deviceProperties": [{"id": 0}],\n"traceEvents": [\n' + ",\n".join(lines) + "\n]}"


@pytest.mark.parametrize(
    ("event", "problems"),
    [
        (op("convolution", X, W, ([8], [1]), *WINDOW), [Conv(dtype="f16", bias=True, **LAYER)]),
        (
            op("convolution_backward", ([2, 8, 5, 5], [200, 25, 5, 1]), X, W, "[8]", *WINDOW, "[False, True, True]"),
            [Conv(dtype="f16", direction="backward_filter", **LAYER)],
        ),
        (op("mm", A, B, dtype="c10::BFloat16"), [Gemm(dtype="bf16", **LINEAR)]),
        (op("addmm", BIAS, A, B, "1", "1"), [Gemm(dtype="f16", epilogue="bias", **LINEAR)]),
        (op("addmm", ([6, 10], [10, 1]), A, B, "1", "1."), [Gemm(dtype="f16", accumulate=True, **LINEAR)]),
        (op("addmm", ([10], [2]), A, B, "1", "1"), [Gemm(dtype="f16", accumulate=True, **LINEAR)]),
        (op("_addmm_activation", BIAS, A, B, "1", "1", "True"), [Gemm(dtype="f16", epilogue="gelu_bias", **LINEAR)]),
        (op("_addmm_activation", BIAS, A, B, "1", "1", "False"), [Gemm(dtype="f16", epilogue="relu_bias", **LINEAR)]),
        (
            op("bmm", ([3, 6, 14], [14, 42, 1]), ([3, 14, 10], [0, 1, 14])),
            [Gemm(dtype="f16", batch=3, lda=42, stride_a=14, stride_b=0, **LINEAR)],
        ),
        (scaled(), [FP8_LINEAR]),
        (scaled(fast="True"), [replace(FP8_LINEAR, fast_accum=True)]),
        (scaled_by_recipe("[1]"), [replace(FP8_LINEAR, row_scales=True, out_dtype="bf16")]),
        (op("max_pool2d_with_indices", X, "[3, 3]", "[2, 2]", "[1, 1]", "[1, 1]", "False"), [Pool(mode="max", **POOL)]),
        (
            op("avg_pool2d", X, "[3, 3]", "[2, 2]", "[1, 1]", "False", "True", None),
            [Pool(mode="average", count_padding=True, **POOL)],
        ),
    ],
)
def test_each_op(event, problems):
    assert read(trace(event)).problems == problems


@pytest.mark.parametrize(("inner", "loss_dtype"), [("float", "f32"), ("c10::Half", None)])
def test_a_loss_has_the_type_of_the_call_inside_it_and_a_gradient_if_autograd_numbered_it(inner, loss_dtype):
    loss = op("cross_entropy_loss", A, ([6], [1]), None, "2", "-100", "0.", **{"Sequence number": 3})
    loss["args"]["Input type"][1] = "long int"
    found = read(trace(loss, op("nll_loss_forward", A, dtype=inner))).problems
    assert [(each.direction, each.reduction, each.classes, each.loss_dtype) for each in found] == [
        (direction, "sum", 14, loss_dtype) for direction in ("forward", "backward")
    ]


def test_cudnns_batch_norm_poses_the_same_problems_as_pytorchs_own():
    vector, training = ([4], [1]), ("True", "0.1", "1e-05")
    events = [
        op("cudnn_batch_norm", X, *[vector] * 4, *training, dtype="float"),
        op("cudnn_batch_norm_backward", X, X, *[vector] * 5, "1e-05", ([0], [1]), dtype="float"),
        op("native_batch_norm", X, *[vector] * 4, *training, dtype="float"),
        op("native_batch_norm_backward", X, X, *[vector] * 5, "True", "1e-05", "[True, True, True]", dtype="float"),
    ]
    found = counts(read(trace(*events)))
    assert [(each.direction, each.layout, count) for each, count in found.items()] == [
        (direction, "channels_last", 2) for direction in ("forward", "backward")
    ]


def test_nested_ops_count_once_in_any_order():
    events = [
        op("conv2d", X, W, None, ts=0, dur=100),
        op("convolution", X, W, None, *WINDOW, ts=1, dur=90),
        op("_convolution", X, W, None, *WINDOW, "False", "False", "True", "True", ts=2, dur=80),
        op("mm", A, B, ts=3),
        op("mm", A, B, ts=3, tid=2),
        op("mm", A, B, ts=91),
    ]
    expected = {Conv(dtype="f16", **LAYER): 1, Gemm(dtype="f16", **LINEAR): 2}
    assert counts(read(trace(*events))) == counts(read(trace(*reversed(events)))) == expected


def test_counts_are_per_step():
    steps = [{"ph": "X", "cat": "user_annotation", "name": f"ProfilerStep#{step}"} for step in (4, 5, 5)]
    text = trace(*steps, *[op("mm", A, B)] * 6)
    assert [item.count for item in read(text).items] == [3]
    assert [item.count for item in read(text, steps=1).items] == [6]


def test_a_mark_that_holds_no_op_is_no_step():
    marks = [{"ph": "X", "name": f"ProfilerStep#{step}", "ts": 100 * step, "dur": 100} for step in range(3)]
    calls = [op("mm", A, B, ts=ts, tid=2) for ts in (10, 20, 110)]
    assert [(item.count, item.per_step) for item in read(trace(*marks, *calls)).items] == [(2, 1.5)]
    assert [item.per_step for item in read(trace(*marks, *calls, op("relu", A, ts=210))).items] == [1]
    assert [item.per_step for item in read(trace(*calls)).items] == [None]


@pytest.mark.parametrize("sign", [{"call": "cudaGraphLaunch"}, {"call": "hipGraphLaunch"}, {"graph id": 2}])
def test_kernels_of_cuda_graphs_are_named_as_left_out(sign):
    eager = [op("mm", A, B, ts=0), *launched("nvjet_tst_TNT", 1, 5, **{"graph id": 0})]
    assert "graph" not in noted(read(trace(*eager)))
    notes = noted(read(trace(*eager, *launched("nvjet_tst_TNT", 20, 6, **sign))))
    assert "CUDA graphs have no shapes and were left out (1, of which 1 GEMMs" in notes


def test_a_kernel_belongs_to_the_op_around_its_launch_whatever_its_external_id():
    calls = op("mm", A, B, dtype="float", ts=0, **{"External id": 9}), op("relu", A, ts=10)
    for ts, dtype in ((2, "tf32"), (12, "f32")):
        (problem,) = read(trace(*calls, *launched("cutlass_80_tensorop_s1688gemm_64x64_tn_align4", ts, 9))).problems
        assert problem.dtype == dtype


@pytest.mark.parametrize(
    "kernels",
    [
        ("volta_fp16_s884gemm_fp16_128x128_ldg8_f2f_tn", "turing_h1688gemm_128x128_ldg8_nt", "ampere_hgemm_32x32_nn"),
        ("nvjet_hsh_64x8_64x16_4x1_v_bz_TNT", "nvjet_hsh_64x8_h_bz_splitK_NTN", "nvjet_hsh_64x8_64x16_2x1_v_bz_NNT"),
        ("sm80_xmma_gemm_f16f16_f16f32_f32_tn_n_tilesize64x64x64", "void Kernel<s16816gemm_nt_align8>", "gemm_nn"),
        ("Cijk_Alik_Bljk_HHS_BH_MT64x64", "Cijk_Ailk_Bjlk_HHS_BH_MT64x64", "Cijk_Ailk_Bljk_HHS_BH_MT64x64"),
    ],
)
def test_without_strides_each_call_is_transposed_as_its_kernel_says(kernels):
    events = []
    for place, kernel in enumerate(kernels, 1):
        events += [op("mm", A, B, ts=10 * place), *launched(kernel, 10 * place + 1, place)]
        events += launched("splitKreduce_kernel", 10 * place + 3, 100 + place)
    workload = read(trace(*events, without=["Input Strides"]))
    assert [(each.trans_a, each.trans_b) for each in workload.problems] == [
        (False, True),
        (True, False),
        (False, False),
    ]
    assert not workload.notes


def test_an_execution_trace_is_named():
    with pytest.raises(BadInput, match=r"execution trace.*record_shapes=True.*export_chrome_trace"):
        read('{\n"schema": "1.0.1", "pid": 1,\n"nodes": [\n{"id": 1, "name": "aten::mm"}]}')


def test_the_oldest_traces_have_no_scalars_either():
    events = op("addmm", BIAS, A, B, "1", "1"), op("convolution", X, W, None, *WINDOW), op("avg_pool2d", X, "[2]")
    workload = read(trace(*events, without=["Input Strides", "Concrete Inputs"]))
    assert workload.problems == [Gemm(dtype="f16", epilogue="bias", **LINEAR)]
    assert "options are not recorded (PyTorch 2.1 and later do): 2" in noted(workload)
    assert read(trace(scaled(), without=["Input Strides"])).problems == [FP8_LINEAR]


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (scaled(scale=([6, 1], [1, 1])), "neither per tensor nor per row"),
        (scaled_by_recipe("[2]"), "neither per tensor nor per row"),
        (op("mm", A, B, "6"), "overload"),
        (op("addmm", BIAS, A, B, "6", "1", "1"), "overload"),
        (op("mm", A, B, ([6, 10], [1, 6])), "out= tensor is transposed"),
        (op("_convolution", X, W, None, *WINDOW, "False", "False", "True", "True"), "bypass"),
        (op("max_pool2d_with_indices", X, "[3, 3]", "[]", "[0, 0]", "[2, 2]", "False"), "dilated pooling"),
        (op("avg_pool2d", X, "[3, 3]", "[]", "[0, 0]", "False", "True", "4"), "divisor"),
        (op("fractional_max_pool2d", X, "[1, 1]"), "other pooling"),
    ],
)
def test_what_the_runtime_leaves_to_pytorch_is_named(event, reason):
    workload = read(trace(op("addmm", BIAS, A, B, "1", "1"), event))
    assert len(workload.items) == 1 and reason in noted(workload)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_under_autocast_the_call_after_the_casts_counts(tmp_path):
    torch = need_module("torch")
    with torch.profiler.profile(record_shapes=True) as profile, torch.autocast("cpu"):
        torch.addmm(torch.ones(10), torch.ones(6, 14), torch.ones(10, 14).t())
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    assert counts(read((tmp_path / "trace.json").read_bytes())) == {Gemm(dtype="bf16", epilogue="bias", **LINEAR): 1}


def test_tf32_is_read_or_assumed_or_set():
    conv, mm = (
        op("convolution", X, W, None, *WINDOW, dtype="float"),
        op("mm", A, B, dtype="float", **{"External id": 7}),
    )

    def dtypes(*events, **options):
        workload = read(trace(*events), **options)
        return [problem.dtype for problem in workload.problems], noted(workload).count("assumed")

    assert dtypes(conv, mm) == (["tf32", "f32"], 2)
    assert dtypes(conv, mm, tf32=True) == (["tf32", "tf32"], 0)
    assert dtypes(conv, mm, tf32=False) == (["f32", "f32"], 0)
    inner = op("_convolution", X, W, None, *WINDOW, "False", "False", "True", "False", dtype="float", ts=1, dur=1)
    kernel = {"ph": "X", "cat": "kernel", "name": "sm90_xmma_gemm_f32f32_tf32f32_f32", "args": {"External id": 7}}
    assert dtypes(conv, mm, inner, kernel) == (["f32", "tf32"], 0)


def test_an_old_trace_has_no_strides():
    text = trace(op("convolution", X, W, None, *WINDOW), op("addmm", BIAS, A, B, "1", "1"), without=["Input Strides"])
    conv, gemm = (workload := read(text)).problems
    assert (conv.layout, gemm.trans_b, noted(workload).count("no strides")) == ("channels_first", True, 2)
    conv, gemm = read(text, layout="channels_last", assume={"trans_b": False}).problems
    assert (conv.layout, gemm.trans_b) == ("channels_last", False)


def test_all_that_is_skipped_is_counted():
    skipped = [op("relu", A), op("relu", A), op("_int_mm", A, B), op("addmm", BIAS, A, B, "0.5", "1")]
    skipped += [op("mm", A, B, dtype="long int")] * 3 + [op("mm", ([0, 14], [14, 1]), B)]
    notes = noted(read(trace(op("mm", A, B), *skipped)))
    for words in ("other ops: 2 (aten::relu 2)", "aten::_int_mm 1", "not 1: 1", "dtype: 3 (long int 3)", "tensors: 1"):
        assert words in notes


def test_a_trace_without_shapes_says_how_to_record_them():
    with pytest.raises(BadInput, match="record_shapes=True"):
        read(trace(op("mm", A, B), without=["Input Dims"]))


@pytest.mark.parametrize(
    "event",
    [
        op("mm", A, A),
        op("mm", A),
        op("mm", A, ([14, float("nan")], [1, 14])),
        op("mm", A, ([14, "x"], [1, 14])),
        op("mm", A, B, ts="soon"),
        op("convolution", X, W, None, "[2 2]", *WINDOW[1:]),
    ],
)
def test_a_malformed_event_is_blamed_on_its_line(event):
    text = trace(op("mm", A, B), event, op("mm", A, B))
    with pytest.raises(BadInput, match="file, line 4: "):
        read(text)
    assert [item.count for item in read(text, skip_bad=True).items] == [2]


def test_a_cut_trace_is_an_error_whose_start_can_still_be_read():
    text = trace(*[op("mm", A, B)] * 3)[:-40]
    with pytest.raises(BadInput, match=r"line 5: .*cut short"):
        read(text)
    assert [item.count for item in read(text, skip_bad=True).items] == [2]


def test_control_characters_that_pytorch_leaves_in_names():
    text = trace(op("mm", A, B), op("stack_frame", A), op("mm", A, B)).replace("stack_frame", "a.py(0): \x01\n")
    assert [item.count for item in read(text).items] == [2]


def test_an_event_larger_than_the_buffer():
    big = op("_foreach_add", A, **{"Call stack": "x" * 3_000_000})
    assert [item.count for item in read(trace(op("mm", A, B), big, op("mm", A, B))).items] == [2]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_trace_that_pytorch_writes_now(tmp_path):
    torch = need_module("torch")
    conv = torch.nn.Conv2d(4, 8, 3, stride=2, padding=1).bfloat16().to(memory_format=torch.channels_last)
    linear = torch.nn.Linear(200, 10).bfloat16()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        linear(conv(torch.ones(X[0]).bfloat16()).flatten(1)).square().sum().backward()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    assert counts(read((tmp_path / "trace.json").read_bytes())) == {
        Conv(dtype="bf16", bias=True, **LAYER): 1,
        Conv(dtype="bf16", direction="backward_filter", **LAYER): 1,
        Gemm(dtype="bf16", m=2, n=10, k=200, trans_b=True, epilogue="bias"): 1,
        Gemm(dtype="bf16", m=2, n=200, k=10): 1,
        Gemm(dtype="bf16", m=10, n=200, k=2, trans_a=True): 1,
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_trace_gives_the_problems_that_the_pytorch_runtime_asks_for(tmp_path):
    torch = need_module("torch")
    import pretune.torch

    class Model(torch.nn.Module):
        def forward(self, x, w, a, b):
            torch.conv_transpose2d(torch.conv2d(x, w, stride=2), w, w.new_ones(4), output_padding=1, stride=2)
            torch.mm(a, b.t(), out=a.new_ones(6, 16)[:, :10])
            torch.addmm(a.new_ones(10), a, b.t(), out=a.new_ones(6, 24)[:, :10])
            torch.addmm(a.new_ones(1, 10), a, b.t())
            torch._addmm_activation(a.new_ones(6, 10), a, b.t())
            return torch.bmm(a.view(2, 3, 14), b.t().expand(2, 14, 10))

    inputs = [torch.ones(shape, dtype=torch.bfloat16) for shape in (X[0], W[0], (6, 14), (10, 14))]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        Model()(*inputs)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    asked = pretune.torch.problems(Model(), *inputs)
    assert len(asked) == 7
    assert counts(read((tmp_path / "trace.json").read_bytes())) == asked
