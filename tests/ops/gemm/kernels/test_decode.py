"""The kernels for a few tokens times a weight matrix."""

import pytest
from msgspec.structs import replace

from pretune.ops.gemm.gpu import KERNELS
from pretune.schema.gemm import Gemm
from pretune.schema.problem import describe_problem
from tests.support.kernels import OwnKernel

LINEAR = Gemm(dtype="bf16", m=13, n=301, k=2096, trans_b=True)
KINDS = [
    replace(LINEAR, m=1, epilogue="bias"),
    replace(LINEAR, dtype="f16", epilogue="gelu_bias", accumulate=True, lda=4192, ldb=2104, ldd=333),
    replace(LINEAR, m=61, k=8, out_dtype="f32"),
    replace(LINEAR, dtype="e4m3", b_dtype="e5m2", epilogue="relu_bias"),
    replace(LINEAR, dtype="e4m3", m=200, row_scales=True),
    replace(LINEAR, dtype="e4m3", m=30, row_scales=True, fast_accum=True),
    replace(LINEAR, dtype="f32", n=300, trans_b=False, ldb=304, epilogue="gelu_bias", accumulate=True),
    replace(LINEAR, dtype="tf32", m=1, n=4, k=12, trans_b=False),
]


def plans(problem):
    return [(kernel, config) for kernel in KERNELS for config in kernel.configs(problem)]


@pytest.mark.gpu
@pytest.mark.parametrize("problem", KINDS, ids=describe_problem)
def test_they_are_right_and_repeat_bit_for_bit(problem):
    kernel = OwnKernel("decode_staged" if problem.trans_b else "decode_columns", needs_hopper=True)
    offered = kernel.configs(problem)
    kernel.check(problem, *offered[:3], *offered[3 :: len(offered) // 8 + 1])


@pytest.mark.parametrize("problem", KINDS[::2], ids=describe_problem)
def test_they_compile(problem):
    for name in {kernel.name for kernel, _ in plans(problem)}:
        assert OwnKernel(name).compiles(problem)


def test_one_compilation_serves_every_size():
    others = [replace(LINEAR, m=1), replace(LINEAR, m=64, lda=8384), replace(LINEAR, n=4096, k=4096)]
    for kernel, config in plans(LINEAR):
        assert len({kernel.source(problem, config).kernels[0].source for problem in (LINEAR, *others)}) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"m": 65},
        {"k": 2097},
        {"ldb": 2100},
        {"lda": 1 << 21},
        {"trans_a": True},
        {"trans_b": False},
        {"batch": 2},
        {"dtype": "f32"},
        {"dtype": "f32", "trans_b": False, "ldb": 304},
        {"dtype": "f32", "trans_b": False, "n": 300, "m": 17},
        {"alignment": 8},
        {"epilogue": "gelu_aux"},
        {"sm_count": 32},
    ],
    ids=str,
)
def test_what_they_decline(fields):
    assert plans(LINEAR) and not plans(replace(LINEAR, **fields))
