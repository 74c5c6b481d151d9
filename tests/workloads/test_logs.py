import pytest
from msgspec.structs import replace

from pretune.schema.conv import Conv
from pretune.schema.errors import BadInput
from pretune.schema.gemm import Gemm
from pretune.workloads import ReadOptions, read_workloads
from tests.support.workloads import counts, noted, read

LINEAR = Gemm(dtype="f16", m=6, n=10, k=14, trans_b=True)
TUNABLE = "GemmTunableOp_Half_TN,tn_10_6_14_ld_14_14_10"
DRIVER = "./bin/MIOpenDriver convfp16 -n 2 -c 4 -H 9 -W 11 -k 8 -y 3 -x 1 -p 1 -q 0 -u 2 -v 1"
LAYER = Conv(dtype="f16", input=(2, 4, 9, 11), weight=(8, 4, 3, 1), padding=(1, 0), stride=(2, 1))


def launch(a=(14, 10), b=(14, 6), d=(10, 6), compute="transa=OP_T", types=("16F",) * 3, more="", function="Matmul"):
    a, b, d = (f"[type=R_{kind} rows={r} cols={c} ld={r}{more}]" for kind, (r, c) in zip(types, (a, b, d), strict=True))
    return (
        f"[2026-01-02 03:04:05][cublasLt][42][Trace][cublasLt{function}] A=0X7F00 Adesc={a} B=0X7F10 Bdesc={b} "
        f"C=0X7F20 Cdesc={d} D=0X7F20 Ddesc={d} computeDesc=[computeType=COMPUTE_32F scaleType=R_32F {compute}] "
        "algo=[algoId=6] workSpace=0X0 workSpaceSizeInBytes=0 beta=0 outOfPlace=0 stream=0X0\n"
    )


def test_a_training_step_has_the_same_keys_in_every_form():
    model = read_workloads(["bert-base"], ReadOptions(batch=2, seq_len=8, dtype="f16", training=True))
    expected = [item.problem for item in model.items if item.name.startswith("intermediate")]
    tunable = read(
        "GemmAndBiasTunableOp_Half_TN,tn_3072_16_768_ld_768_768_3072\n"
        "GemmTunableOp_Half_NN,nn_768_16_3072_ld_768_3072_768\n"
        "GemmTunableOp_Half_NT,nt_768_3072_16_ld_768_3072_768\n"
    )
    log = read(
        launch((768, 3072), (768, 16), (3072, 16), "transa=OP_T epilogue=EPILOGUE_BIAS biasPointer=0x7f40")
        + launch((768, 3072), (3072, 16), (768, 16), "smCountTarget=132", function="HSHMatmul")
        + launch((768, 16), (3072, 16), (768, 3072), "transb=OP_T smCountTarget=132", function="HSHMatmul")
    )
    assert tunable.problems == log.problems == expected


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        (launch(), {}),
        ("step 1 loss 0.3\n" + launch().replace("[Trace]", "[Api]") + "[rank0] " + launch(), {}),
        (launch().replace("beta=0", "beta=1"), {"accumulate": True}),
        (launch().replace("beta=0", "beta=?"), {"accumulate": True}),
        (launch().replace("B=0X7F10", "B=0X7F14"), {"alignment": 4}),
        (launch().replace("cols=6 ld=14", "cols=6 ld=16"), {"lda": 16}),
        (launch(compute="transa=OP_T smCountTarget=100"), {"sm_count": 100}),
        (launch(compute="transa=OP_T epilogue=EPILOGUE_BGRADA"), {"epilogue": "bgradb"}),
        (launch(types=("32F",) * 3), {"dtype": "f32"}),
        (launch(types=("32F",) * 3).replace("COMPUTE_32F", "COMPUTE_32F_FAST_TF32"), {"dtype": "tf32"}),
        (launch(types=("8F_E4M3", "8F_E5M2", "16F")), {"dtype": "e5m2", "b_dtype": "e4m3", "out_dtype": "f16"}),
        (launch(more=" batchCount=3 stridedBatchOffset=140"), {"batch": 3, "stride_a": 140, "stride_d": 140}),
        (
            launch((6, 14), (10, 14), (6, 10), "transb=OP_T", more=" order=ORDER_ROW")
            .replace("cols=14 ld=6", "cols=14 ld=14")
            .replace("cols=14 ld=10", "cols=14 ld=14")
            .replace("cols=10 ld=6", "cols=10 ld=10"),
            {},
        ),
    ],
)
def test_cublaslt_launches(text, changes):
    assert counts(read(text)) == {replace(LINEAR, **changes): 1}


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        (f"Validator,PT_VERSION,2.4.0\n{TUNABLE},Default,0.1", {}),
        ("GemmTunableOp_Half_TN,tn_10_6_14,Gemm_Rocblas_1,0.1", {}),
        (TUNABLE.replace("ld_14_14_10", "ld_16_24_32"), {"ldb": 16, "lda": 24, "ldd": 32}),
        (TUNABLE.replace("Half", "tf32"), {"dtype": "tf32"}),
        ("GemmStridedBatchedTunableOp_double_TN,tn_10_6_14_B_3_ld_14_14_10", {"dtype": "f64", "batch": 3}),
        (
            "GemmStridedBatchedTunableOp_Half_TN,tn_10_6_14_B_3_ld_14_14_10,"
            "- { function: matmul, stride_a: 0, stride_b: 84, stride_c: 60, alpha: 1.000000, beta: 1.000000 }",
            {"batch": 3, "stride_b": 0, "accumulate": True},
        ),
        (
            TUNABLE.replace("Gemm", "GemmAndBias") + ",- { activation: GELU, bias_type: f16_r }",
            {"epilogue": "gelu_bias"},
        ),
        (
            "ScaledGemmTunableOp_Float8_e5m2_Float8_e4m3fn_Half_TN,tn_10_6_14_ld_14_14_10_rw_0_bias_Half",
            {"dtype": "e5m2", "b_dtype": "e4m3", "out_dtype": "f16", "epilogue": "bias"},
        ),
    ],
)
def test_tunableop_lines(text, changes):
    assert read(text).problems == [replace(LINEAR, **changes)]


def test_a_beta_in_gpu_memory_is_assumed_and_can_be_set():
    text = launch(compute="pointerMode=MODE_DEVICE transa=OP_T").replace("beta=0", "beta=?")
    assert read(text).problems == [LINEAR] and "beta is in GPU memory" in noted(read(text))
    workload = read(text, assume={"accumulate": True})
    assert workload.problems == [replace(LINEAR, accumulate=True)] and not workload.notes


def test_a_miopen_search_counts_only_where_no_call_names_its_problem():
    lines = [f"MIOpen(HIP): Command [LogCmd{kind}Convolution] {DRIVER} -F 1" for kind in ("Find", "", "", "Find")]
    lines += [f"miopenFindConvolutionBackwardWeightsAlgorithm: {DRIVER}"] * 2
    assert counts(read("\n".join(lines))) == {LAYER: 2, replace(LAYER, direction="backward_filter"): 1}


def test_what_tunableop_does_not_record_is_said_and_can_be_set():
    text = "GemmStridedBatchedTunableOp_float_TN,tn_10_6_14_B_3"
    assert all(words in noted(read(text)) for words in ("TF32", "packed rows", "packed batches"))
    workload = read(text, tf32=True, assume={"stride_b": 0, "lda": 16, "groups": 2})
    assert workload.problems == [replace(LINEAR, dtype="tf32", batch=3, stride_b=0, lda=16)]
    assert "packed" not in noted(workload) and "--assume groups had no effect" in workload.notes


@pytest.mark.parametrize(
    ("text", "directions"),
    [
        (DRIVER, ["forward", "backward_data", "backward_filter"]),
        (DRIVER + " -F 0", ["forward", "backward_data", "backward_filter"]),
        (DRIVER + " -F 6 -t 1 -S -1 > out.txt", ["backward_data", "backward_filter"]),
        (DRIVER.replace("./bin/MIOpenDriver", "MIOpenDriver:") + " -F 2", ["backward_data"]),
        (DRIVER + " -g 1, -F 4.", ["backward_filter"]),
        ("miopenConvolutionBackwardWeights: " + DRIVER, ["backward_filter"]),
        ("MIOpen(HIP): Command [LogCmdConvolution] " + DRIVER + " \\\n --forw=1 # the stem", ["forward"]),
    ],
)
def test_miopen_directions(text, directions):
    assert read(text).problems == [replace(LAYER, direction=direction) for direction in directions]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("-I NHWC -O NHWC --fil_layout NHWC -b 1", replace(LAYER, layout="channels_last", bias=True)),
        ("--group_count 2 -l 2", replace(LAYER, groups=2, weight=(8, 2, 3, 1), dilation=2)),
        ("-z valid", replace(LAYER, padding=0)),
        (
            "-_ 3 -! 5 -@ 2 -$ 1 -# 3 -^ 2",
            Conv(
                dtype="f16",
                input=(2, 4, 5, 9, 11),
                weight=(8, 4, 2, 3, 1),
                padding=(1, 1, 0),
                stride=(3, 2, 1),
                dilation=(2, 1, 1),
            ),
        ),
        ("-m trans -Y 1", replace(LAYER, direction="backward_data", input=(2, 8, 18, 11), weight=(4, 8, 3, 1))),
    ],
)
def test_miopen_flags(flags, problem):
    assert read(f"{DRIVER} -F 1 {flags}").problems == [problem]


@pytest.mark.parametrize(
    ("good", "other", "note"),
    [
        (launch(), launch(types=("8I", "8I", "32I")), "unsupported dtype: 1 (R_8I R_32I 1)"),
        (launch(), launch(function="MatrixTransform"), "other ops: 1"),
        (launch(), launch(compute="transa=OP_T aScaleMode=VEC32_UE8M0"), "not per tensor: 1"),
        (launch(), "loss 0.3", "did not write: 1"),
        (TUNABLE, TUNABLE.replace("Half", "c10::complex<float>"), "unsupported dtype: 1"),
        (DRIVER + " -F 1", DRIVER.replace("fp16", "int8"), "unsupported dtype: 1 (convint8 1)"),
        (DRIVER + " -F 1", "MIOpenDriver bnorm -n 2", "other ops: 1 (bnorm 1)"),
    ],
)
def test_what_is_not_ours_is_counted(good, other, note):
    workload = read(f"{good}\n{other}\n{good}")
    assert [item.count for item in workload.items] == [2]
    assert note in noted(workload)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (launch(), launch()[:150]),
        (launch(), launch()[:150] + launch()),
        (launch(), launch().replace("rows=14", "rows=x")),
        (launch(), launch(d=(11, 6))),
        (launch(), launch().replace("ld=14", "ld=3")),
        (TUNABLE, TUNABLE[:-3]),
        (TUNABLE, TUNABLE.replace("ld_14", "ld_3")),
        (TUNABLE, "nonsense"),
        (DRIVER + " -F 1", DRIVER + " -F"),
        (DRIVER + " -F 1", DRIVER + " -F 9"),
        (DRIVER + " -F 1", DRIVER + " -g 3"),
        (DRIVER + " -F 1", DRIVER + " -n two"),
    ],
)
def test_a_malformed_line_is_blamed_and_can_be_skipped(good, bad):
    text = f"{good.strip()}\n{bad.strip()}\n{good}"
    with pytest.raises(BadInput, match="file, line 2: "):
        read(text)
    assert [item.count for item in read(text, skip_bad=True).items] == [2]
