"""Plans in place of the attention that PyTorch spells out in products."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import pretune.torch
from pretune.schema.plan import PyTorchPlan
from tests.support.pytorch import DEVICES, assert_same, recorded
from tests.support.tuning import profiler_on, search
from tests.torch.eager.attention.test_serving import both_passes, plant

on_each_plan = pytest.mark.parametrize(
    ("device", "plan"),
    [
        ("cpu", None),
        *(pytest.param("cuda", plan, marks=pytest.mark.gpu) for plan in (None, PyTorchPlan("efficient"))),
    ],
    ids=str,
)


def tensors(device, q, k, v=None, dtype=torch.float32, grad=True):
    """They lie with their heads inside their tokens."""
    torch.manual_seed(0)
    made = (torch.randn(shape, device=device, dtype=dtype) for shape in (q, k, v or k))
    return [each.transpose(-2, -3).contiguous().transpose(-2, -3).requires_grad_(grad) for each in made]


def grouped(device, **options):
    """With values of another size, the CPU spells it out too."""
    return tensors(device, (2, 4, 24, 16), (2, 2, 24, 16), (2, 2, 24, 8), **options)


def five(device, **options):
    return tensors(device, (2, 3, 4, 24, 16), (2, 3, 4, 40, 16), **options)


def mask(device, *shape):
    seen = torch.rand(shape, generator=torch.Generator().manual_seed(1)) < 0.7
    seen[..., 3, :] = False
    return seen.to(device)


CALLS = {
    "grouped": lambda device: (grouped(device), {"enable_gqa": True, "is_causal": True}),
    "grouped, masked": lambda device: (
        grouped(device, grad=False),
        {"enable_gqa": True, "attn_mask": mask(device, 24, 24)},
    ),
    "five axes": lambda device: (five(device), {"scale": 0.3, "is_causal": True}),
    "in f16": lambda device: (five(device, dtype=torch.float16), {}),
    "a mask for each window": lambda device: (five(device), {"attn_mask": mask(device, 3, 1, 24, 40)}),
    "a mask for each sample": lambda device: (five(device, grad=False), {"attn_mask": mask(device, 2, 1, 1, 24, 40)}),
    "axes that no view joins": lambda device: ([each.transpose(0, 1) for each in five(device)], {}),
    "groups as an axis": lambda device: (tensors(device, (2, 2, 3, 1, 16), (2, 2, 1, 40, 16), grad=False), {}),
    "six axes": lambda device: (tensors(device, (2, 1, 2, 1, 24, 16), (2, 1, 2, 1, 24, 16)), {}),
}


def check_served(device, plan, function, calls=1, tolerance=1e-4):
    theirs, _ = plant(device, function, plan)
    pretune.torch.enable(device=device)
    ours = function()
    assert_same(ours, theirs, tolerance)
    assert pretune.torch.stats()["served"] == calls
    return ours, theirs


@on_each_plan
@pytest.mark.parametrize("name", CALLS)
def test_the_results_and_strides_are_pytorchs(device, plan, name):
    inputs, named = CALLS[name](device)
    run = partial(both_passes, sdpa, inputs, **named)
    ours, theirs = check_served(device, plan, run, tolerance=4e-3 if "f16" in name else 1e-4)
    assert ours[0].stride() == theirs[0].stride()


@on_each_plan
def test_a_gradient_penalty(device, plan):
    (q, k, v), seen = grouped(device), mask(device, 2, 1, 24, 24)

    def penalized():
        y = sdpa(q, k, v.detach(), seen, enable_gqa=True)
        (slope,) = torch.autograd.grad(y.square().sum(), q, create_graph=True)
        return [each.contiguous() for each in (slope, *torch.autograd.grad(slope.square().sum(), (q, k)))]

    check_served(device, plan, penalized, tolerance=1e-3)


@on_each_plan
def test_the_result_and_the_inputs_may_be_changed_before_the_backward_pass(device, plan):
    def forward(*leaves):
        inputs, seen = [each * 1 for each in leaves], mask(device, 24, 24)
        y = sdpa(*inputs, seen, enable_gqa=True).view(8, 24, 8).mul_(2)
        for each in (*inputs, seen):
            each.zero_()
        return y

    check_served(device, plan, partial(both_passes, forward, grouped(device)))


@on_each_plan
def test_checkpointing(device, plan):
    run = partial(both_passes, partial(checkpoint, sdpa, use_reentrant=False), five(device))
    check_served(device, plan, run, calls=2)


@pytest.mark.parametrize("device", DEVICES)
def test_what_a_fused_kernel_would_compute_otherwise_poses_only_products(device):
    q, k, v = five(device)

    def run():
        sdpa(q, k, v, dropout_p=0.1)
        sdpa(q, k, v, torch.zeros(24, 40, device=device))
        sdpa(q, k[:1], v[:1])
        sdpa(q.double(), k.double(), v.double())
        with pytest.raises(RuntimeError, match="must match"):
            sdpa(q, k, v, mask(device, 5, 1, 24, 40))

    assert {problem.op for problem in recorded(device, run)[1]} == {"gemm"}


def test_a_model_poses_with_no_data_what_it_does_when_run():
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return sdpa(q, k, v, is_causal=True), sdpa(q[0], k[0, :, :2], v[0, :, :2, :, :8], enable_gqa=True)

    inputs = five("cpu", grad=False)
    ran = {each for each in recorded("cpu", partial(Model(), *inputs))[1] if each.op == "attention"}
    assert len(ran) == 2 and ran <= set(pretune.torch.problems(Model(), *inputs))


@pytest.mark.gpu
def test_the_baseline_is_the_products_and_under_tf32_they_run(monkeypatch):
    run = partial(sdpa, *tensors("cuda", (1, 2, 8, 1024, 64), (1, 2, 8, 1024, 64), grad=False))
    theirs, problems = recorded("cuda", run)
    monkeypatch.setattr(profiler_on(0), "pytorch", torch.__version__)
    tuned = search(0, next(each for each in problems if each.op == "attention"), effort="quick")
    assert tuned.record.baseline.memory_bytes > 16 * 1024 * 1024 * 4  # the scores
    plant("cuda", run, tuned.record.plans[0].plan)
    pretune.torch.enable()
    assert_same(run(), theirs, 1e-4)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    run()
    assert pretune.torch.stats()["served"] == 1
