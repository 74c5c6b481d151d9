import pytest

from pretune.schema.errors import BadInput
from pretune.schema.gemm import Gemm
from tests.support.workloads import counts, noted, read

COMMAND = "hipblaslt-bench --api_method c -m 96 -n 24 -k 40 --alpha 1.000000 --beta 0.000000 --transA T --transB N "
COMMAND += "--stride_a 0 --stride_b 0 --stride_d 0 -r bf16_r --compute_type f32_r --solution_index -1"
LINEAR = {"dtype": "bf16", "m": 24, "n": 96, "k": 40, "trans_b": True}
HEADER = "transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,beta,ldb,ldc,ldd,{},compute_type,bias_vector,us"
ROW = "T,N,0,1,96,24,40,1,40,0,40,96,96,{},f32_r,0, 3.5"


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("--lda 48 --ldb 56 --ldc 104 --ldd 104", {"ldb": 48, "lda": 56, "ldd": 104}),
        ("--transA N --transB T", {"trans_b": False, "trans_a": True}),
        ("--beta 1 # --bias_vector", {"accumulate": True}),
        ("--bias_vector --activation_type gelu", {"epilogue": "gelu_bias"}),
        ("--batch_count 3", {"batch": 3}),
        ("--batch_count 3 --stride_b 960 --stride_d 2304", {"batch": 3, "stride_b": 0}),
        ("\\\n --d_type=f32_r", {"out_dtype": "f32"}),
        ("-r f32_r --compute_type xf32_r", {"dtype": "tf32"}),
        ("--a_type f8_r --b_type bf8_r --scaleA 1 --scaleB 1", {"dtype": "e5m2", "b_dtype": "e4m3"}),
        ("--a_type f8_r --b_type f8_r --scaleA 2 --scaleB 2", {"dtype": "e4m3", "row_scales": True}),
    ],
)
def test_commands_are_column_major(flags, fields):
    assert read(f"./{COMMAND} {flags}\n").problems == [Gemm(**LINEAR | fields)]


def test_calls_are_counted_among_other_output():
    workload = read(f"loading\n[rank0]: {COMMAND}\n     11 {COMMAND}\n")
    assert counts(workload) == {Gemm(**LINEAR): 12} and "no hipblaslt-bench command or result: 1" in noted(workload)


@pytest.mark.parametrize(
    "flags",
    ["--alpha 0.5", "--swizzleA", "--gradient", "--a_type f8_fnuz_r", "--activation_type swish", "--scaleA 3", "-m 0"],
)
def test_a_call_that_is_not_ours_is_skipped(flags):
    workload = read(f"{COMMAND}\n{COMMAND} {flags}\n")
    assert counts(workload) == {Gemm(**LINEAR): 1} and "skipped" in noted(workload)


@pytest.mark.parametrize("types", ["d_type", "a_type,b_type,d_type"])
@pytest.mark.parametrize("frame", ["{}\n{}\n", "version: 1\n" * 30 + "[0]:{}\n    {}\n    --Solution index: 7\n"])
def test_results(types, frame):
    text = frame.format(HEADER.format(types), ROW.format(",".join(["bf16_r"] * len(types.split(",")))))
    assert read(text).problems == read(text.replace(",", ";")).problems == [Gemm(**LINEAR)]


def test_columns_may_come_in_any_order():
    lines = (",".join(line.split(",")[::-1]) for line in (HEADER.format("d_type"), ROW.format("bf16_r")))
    assert read("\n".join(lines)).problems == [Gemm(**LINEAR)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{COMMAND} -k many", "line 1: field 'k'"),
        (f"{COMMAND} --beta", "line 1: field 'beta'"),
        (f"{COMMAND} -k", "line 1: field 'k'"),
        (f"{COMMAND} --transA X", "line 1: field 'transA'"),
        (HEADER.format("d_type") + "\nT,N,0,1,96", "line 2: 5 cells under a header of 17"),
        (HEADER.format("d_type") + "\n" + ROW.format("bf16_r").replace("96", '"1,096"'), "line 2: 20 cells"),
        (HEADER.format("note") + "\n" + ROW.format("x"), "line 1: field 'd_type': missing"),
    ],
)
def test_a_bad_line_names_its_cause(text, message):
    with pytest.raises(BadInput, match=message):
        read(text)


def test_a_table_with_only_blas_names_is_row_major_and_says_so():
    workload = read("transA,transB,m,n,k\nN,T,24,96,40\n", dtype="bf16")
    assert workload.problems == [Gemm(**LINEAR)] and "they are column-major" in noted(workload)
