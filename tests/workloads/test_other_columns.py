import pytest

from pretune.schema.errors import BadInput
from pretune.schema.gemm import Gemm
from tests.support.workloads import noted, read


def sheet(columns, *rows):
    return "\n".join([f"M,N,K,{columns}", *(f"16,32,48,{row}" for row in rows)])


@pytest.mark.parametrize(
    ("columns", "row", "fields"),
    [
        ("B", "4", {"batch": 4}),
        ("bias,scaleAB,bpreshuffle", "True,False,False", {"epilogue": "bias"}),
        ("bias,dtype,outdtype", "False,torch.float16,torch.float32", {"dtype": "f16", "out_dtype": "f32"}),
        ("has_bias,activation", "1,GELU", {"epilogue": "gelu_bias"}),
        ("bias,epilogue", "yes,relu_aux", {"epilogue": "relu_aux_bias"}),
        ("activation", "relu", {"epilogue": "relu"}),
        ("q_dtype_w", "torch.float8_e4m3fn", {"dtype": "e4m3"}),
        ("dtype,scaleAB", "torch.float8_e4m3fn,True", {"dtype": "e4m3"}),
    ],
)
def test_columns_that_change_the_problem(columns, row, fields):
    workload = read(sheet(columns, row), dtype="bf16")
    assert workload.problems == [Gemm(**{"dtype": "bf16", "m": 16, "n": 32, "k": 48} | fields)]
    assert "--assume trans_b=true" in noted(workload)


def test_columns_of_results_are_named_and_passed_over():
    columns = "gfx, cu_num, kernelId, Time (ms), triton_TFLOPS, errRatio, kernel"
    text = ",M,N,K,B," + columns + "\n0,16,32,48,2,gfx942,304,7,1.024,nan,0.0,[tile(64"
    workload = read(text, dtype="f16", assume={"trans_b": True})
    assert workload.problems == [Gemm(dtype="f16", m=16, n=32, k=48, batch=2, trans_b=True)]
    (note,) = workload.notes
    assert note.endswith(f"the unnamed first, {columns}")


@pytest.mark.parametrize(
    ("columns", "ours", "other", "reason"),
    [
        ("bpreshuffle", "False", "True", "shuffled"),
        ("scaleAB", "False", "True", "not FP8"),
        ("q_dtype_w", "torch.float8_e4m3fn", "torch.int8", "unsupported dtype: 1 (torch.int8 1)"),
        ("dtype,us", "bf16,1", "torch.float8_e4m3fnuz,1", "unsupported dtype"),
        ("w_scale_block", "", "128x128", "not per tensor"),
    ],
)
def test_rows_that_are_not_our_problems_are_counted(columns, ours, other, reason):
    workload = read(sheet(columns, ours, other), dtype="bf16")
    assert [item.count for item in workload.items] == [1] and reason in noted(workload)


@pytest.mark.parametrize(
    ("columns", "row", "message"),
    [
        ("us,topk", "1,2", "'topk': unknown"),
        ("beta", "1", "'beta': unknown"),
        ("B,batch", "2,3", "'batch': given twice"),
        ("bias", "maybe", "'bias': expected true or false"),
        ("bias,epilogue", "no,gelu_bias", "'bias': does not agree"),
    ],
)
def test_any_other_column_is_refused(columns, row, message):
    with pytest.raises(BadInput, match=message):
        read(sheet(columns, row), dtype="bf16")
