import pytest

from pretune.schema.errors import BadInput
from pretune.schema.gemm import Gemm
from tests.support.workloads import noted, read

COMMAND = "hipblaslt-bench --api_method c -m 96 -n 24 -k 40 --alpha 1.000000 --beta 0.000000 --transA T --transB N "
COMMAND += "--stride_a 0 --stride_b 0 --stride_d 0 -r bf16_r --compute_type f32_r --solution_index -1"
LINEAR = {"dtype": "bf16", "m": 24, "n": 96, "k": 40, "trans_b": True}
HEADER = "transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,beta,ldb,ldc,ldd,d_type,compute_type,bias_vector,us"
ROW = "T,N,0,1,96,24,40,1,40,0,40,96,96,bf16_r,f32_r,0, 3.5"


@pytest.mark.parametrize(
    "text",
    [
        f"./{COMMAND}\n",
        f"loading\n[rank0]: {COMMAND}\n",
        f"{HEADER}\n{ROW}\n",
        f"[0]:{HEADER}\n{ROW}\n".replace(",", ";"),
        "version: 1\n" * 30 + f"[0]:{HEADER}\n    {ROW}\n",
    ],
)
def test_commands_and_results_are_refused_by_name(text):
    with pytest.raises(BadInput, match=r"hipblaslt-bench.*column-major"):
        read(text, skip_bad=True)


def test_a_problem_may_be_named_after_its_command():
    assert read(f"name,m,n,k,trans_b\n{COMMAND},24,96,40,yes\n", dtype="bf16").problems == [Gemm(**LINEAR)]


def test_a_table_with_only_blas_names_is_row_major_and_says_so():
    workload = read("transA,transB,m,n,k\nN,T,24,96,40\n", dtype="bf16")
    assert workload.problems == [Gemm(**LINEAR)] and "they are column-major" in noted(workload)
