import itertools

import pytest
from msgspec.structs import replace

import pretune
from pretune import settings
from pretune.cache.library import open_store
from pretune.schema.conv import ACTIVATIONS, Conv
from pretune.schema.errors import BadInput
from pretune.schema.fusion import can_fuse
from pretune.schema.gemm import Gemm
from pretune.schema.plan import Composite, CublasLtPlan, CudnnPlan, Inner, KernelPlan
from pretune.schema.problem import problem_fields
from pretune.schema.target import Target
from tests.support.records import H200, tuned

DENSE = Conv(dtype="f16", input=(2, 16, 9, 9), weight=(8, 16, 3, 3), padding=1, layout="channels_last", bias=True)
DEPTHWISE = replace(DENSE, weight=(16, 1, 3, 3), groups=16)


def gpu(capability):
    return f"gpu-sm{capability}x108-cu12-cudnn9.19.0-lt12.9.0"


def test_cutlass_takes_three_compute_capabilities():
    assert [each for each in (70, 75, 80, 86, 87, 89, 90, 100) if can_fuse(DENSE, gpu(each)).cutlass] == [75, 80, 86]


def patterns(problem):
    every = itertools.product(ACTIVATIONS, (None, "before_activation", "after_activation"))
    return {(a, r) for a, r in every if can_fuse(replace(problem, activation=a, residual=r), gpu(80)).cutlass}


def test_cutlass_patterns():
    residuals = {("relu", "before_activation"), ("swish", "after_activation")}
    residuals |= {("identity", "before_activation"), ("identity", "after_activation")}
    assert patterns(DENSE) == {(activation, None) for activation in ACTIVATIONS} | residuals
    assert patterns(DEPTHWISE) == {(activation, None) for activation in ("identity", "relu", "swish", "sigmoid")}
    assert can_fuse(replace(DEPTHWISE, stride=2), gpu(80)).cutlass


@pytest.mark.parametrize(
    ("problem", "why"),
    [
        (replace(DENSE, bias=False, activation="relu"), "bias"),
        (replace(DENSE, weight=(12, 16, 3, 3)), "divide by 8"),
        (replace(DENSE, input=(2, 3, 9, 9), weight=(8, 3, 3, 3)), "divide by 8"),
        (replace(DENSE, padding=((0, 1), (0, 1))), "symmetric"),
        (replace(DENSE, direction="backward_data"), "forward"),
        (replace(DENSE, weight=(8, 8, 3, 3), groups=2), "groups"),
        (Conv(dtype="f16", input=(2, 8, 9), weight=(8, 8, 3), bias=True), "2-D"),
        (replace(DEPTHWISE, weight=(32, 1, 3, 3)), "groups"),
        (replace(DEPTHWISE, weight=(16, 1, 5, 5)), "3x3"),
        (replace(DEPTHWISE, stride=(1, 2)), "equal strides"),
        (replace(DEPTHWISE, stride=3), "equal strides"),
        (replace(DEPTHWISE, dilation=2), "dilation"),
        (Gemm(dtype="f16", m=8, n=8, k=8, epilogue="bias"), "convolutions only"),
    ],
)
def test_cutlass_says_why_not_and_the_epilogue_kernel_still_admits(problem, why):
    fusion = can_fuse(problem, gpu(80))
    [reason] = fusion.cutlass.reasons
    assert not fusion.cutlass and why in reason
    assert fusion.epilogue_kernel


@pytest.mark.parametrize(
    ("problem", "target", "why"),
    [
        (DENSE, "cpu", "no GPU"),
        (replace(DENSE, dtype="bf16"), gpu(75), "8.0"),
        (replace(DENSE, dtype="f32"), H200, "tensor cores"),
        (replace(DENSE, layout="channels_first"), H200, "channels_last"),
        (replace(DENSE, alignment=4), H200, "aligned"),
        (DEPTHWISE, gpu(75), "groups"),
        (replace(DEPTHWISE, direction="backward_data"), H200, "groups"),
        (replace(DENSE, weight=(7, 16, 3, 3)), gpu(70), "4 bytes"),
    ],
)
def test_cudnn_says_why_not(problem, target, why):
    verdict = can_fuse(problem, target).cudnn
    assert not verdict and why in verdict.reasons[0]


def test_cudnn_admits_only_provisionally_until_a_record_proves_it():
    assert "only tuning proves it" in can_fuse(DEPTHWISE, Target.parse(H200)).cudnn.reasons[0]
    outside = replace(DENSE, layout="channels_first")
    assert can_fuse(outside, H200, tuned(outside, H200, [CudnnPlan(3)]).record).cudnn


UNFUSED = Composite("unfuse", (), (Inner(DENSE.plain(), CudnnPlan(3)),))
AS_GEMM = Inner(Gemm(dtype="f16", m=8, n=8, k=8, epilogue="bias"), CublasLtPlan(6))


@pytest.mark.parametrize(
    ("plan", "winner", "how"),
    [
        (CudnnPlan(3), "cudnn", "engine 3"),
        (UNFUSED, "epilogue_kernel", "then one epilogue kernel"),
        (Composite("layout", (), (Inner(DENSE, UNFUSED),)), "epilogue_kernel", "then one epilogue kernel"),
        (Composite("layout", (), (Inner(DENSE, CudnnPlan(3)),)), "cudnn", "engine 3"),
        (Composite("patches", (), (AS_GEMM,)), "cublaslt", "own epilogue"),
        (KernelPlan("depthwise"), "epilogue_kernel", "own depthwise kernel"),
    ],
)
def test_the_winner_is_the_best_plans_route(plan, winner, how):
    fusion = can_fuse(DENSE, H200, tuned(DENSE, H200, [plan, CudnnPlan(9)]).record)
    assert fusion.winner == winner and how in fusion.how


def test_the_top_level_teller_reads_the_cache_and_notes_no_miss(redis_url, redis_client, monkeypatch):
    monkeypatch.setenv("PRETUNE_URL", redis_url)
    monkeypatch.setenv("PRETUNE_TIMEOUT_MS", "20000")
    assert pretune.can_fuse(problem_fields(DENSE), H200).winner is None
    assert not redis_client.keys("*miss*")
    with open_store(settings.load()) as store:
        store.publish(tuned(DENSE, H200, [UNFUSED]))
    assert pretune.can_fuse(problem_fields(DENSE), H200).winner == "epilogue_kernel"


@pytest.mark.parametrize("arguments", [(DENSE, "h200"), (DENSE, 90), ("conv", H200), ({"op": "conv"}, H200)])
def test_bad_arguments(arguments):
    with pytest.raises(BadInput):
        pretune.can_fuse(*arguments)
