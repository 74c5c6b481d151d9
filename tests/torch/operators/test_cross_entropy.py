"""A served loss is as right as PyTorch's."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import pretune.torch
from tests.support.pytorch import DEVICES, assert_same, check_calls, recorded, serving, winners
from tests.support.tuning import keep

on_each_device = pytest.mark.parametrize("device", DEVICES)


def drawn(device, shape=(6, 16), dtype=torch.float32):
    values = torch.Generator().manual_seed(0)
    logits = torch.randn(shape, generator=values).to(device, dtype).requires_grad_()
    return logits, torch.randint(shape[1], (shape[0], *shape[2:]), generator=values).to(device)


def step(logits, target, **options):
    loss = cross_entropy(logits, target, **options)
    return loss, torch.autograd.grad((loss * 3).sum(), logits)


@on_each_device
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(6, 16), (2, 5, 3, 4)], ids=str)
def test_weights_smoothing_and_an_ignored_class(device, shape, reduction):
    logits, target = drawn(device, shape)
    options = {"weight": torch.arange(1.0, shape[1] + 1, device=device), "ignore_index": int(target.flatten()[0])}
    last = logits.movedim(1, -1).contiguous().movedim(-1, 1)
    run = partial(step, last, target, reduction=reduction, **options)
    check_calls(device, lambda: [run(label_smoothing=each) for each in (0.1, 0.4)], 2)


@on_each_device
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_every_target_ignored(device, smoothing):
    logits, target = drawn(device)
    loss, (gradient,) = check_calls(device, partial(step, logits, target * 0 - 100, label_smoothing=smoothing), 1)
    assert loss.isnan() and not gradient.any()


@on_each_device
def test_masked_classes_large_logits_and_a_nan(device):
    logits, target = drawn(device)
    with torch.no_grad():
        logits[0, target[0] - 1], logits[2, 0] = -torch.inf, torch.nan
        logits[1] += 1e4
    loss, _ = check_calls(device, partial(step, logits, target, reduction="none"), 1)
    assert loss.isfinite().tolist() == [True, True, False, True, True, True]


def test_a_class_out_of_range_is_pytorchs_error_and_the_plan_stays():
    logits, target = drawn("cpu")
    with serving("cpu", run := partial(step, logits, target)):
        for wrong in (16, -1):
            with pytest.raises(IndexError, match=f"Target {wrong} is out of bounds"):
                cross_entropy(logits, torch.full_like(target, wrong))
        run()
    assert pretune.torch.stats()["served"] == 1


@pytest.mark.gpu
def test_a_class_out_of_range_is_an_assertion_on_the_gpu():
    with serving("cuda", partial(cross_entropy, drawn("cuda")[0].detach(), drawn("cuda")[1])):
        pass
    program = """
import torch, pretune.torch
pretune.torch.enable()
loss = lambda index: torch.nn.functional.cross_entropy(torch.ones(6, 16).cuda(), torch.full((6,), index).cuda()).item()
loss(15)
print(pretune.torch.stats()["served"], flush=True)
loss(16)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert ended.stdout.startswith("1\n") and ended.returncode and "device-side assert" in ended.stderr, ended.stderr


@on_each_device
def test_the_program_may_overwrite_its_logits_and_its_loss_before_the_backward_pass(device):
    def run():
        leaf, target = drawn(device)
        loss = cross_entropy(logits := leaf * 2, target)
        logits.zero_()
        loss /= 4
        return torch.autograd.grad(loss, leaf)

    check_calls(device, run, 1)


@on_each_device
def test_second_derivatives_and_batched_gradients(device):
    def run():
        logits, target = drawn(device)
        losses = cross_entropy(logits, target, reduction="none")
        (first,) = torch.autograd.grad(losses.sum(), logits, create_graph=True)
        rows = torch.autograd.grad(losses, logits, torch.eye(6).to(device), retain_graph=True, is_grads_batched=True)
        return rows, torch.autograd.grad(first.square().sum(), logits)

    check_calls(device, run, 1)


@on_each_device
@pytest.mark.filterwarnings("ignore")
def test_transforms_and_checkpoints_get_pytorchs_composite(device):
    logits, target = drawn(device)
    loss = partial(cross_entropy, target=target)
    with serving(device, partial(step, logits, target)) as (_, theirs):
        for each in (partial(checkpoint, loss, use_reentrant=False), torch.compile(loss, backend="aot_eager")):
            assert_same(torch.autograd.grad(each(logits) * 3, logits), theirs, 1e-5)
        assert_same((torch.func.grad(loss)(logits) * 3,), theirs, 1e-5)
    assert pretune.torch.stats()["served"] == 0


@on_each_device
def test_the_backward_pass_may_come_after_pretune_is_disabled(device):
    logits, target = drawn(device)
    with serving(device, partial(step, logits, target)) as (_, theirs):
        loss = cross_entropy(logits, target)
    assert_same(torch.autograd.grad(loss * 3, logits), theirs, 1e-4)


@on_each_device
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_training_needs_plans_for_both_passes(device, direction):
    check_calls(device, partial(step, *drawn(device)), 0, wanted=lambda problem: problem.direction == direction)


@pytest.mark.parametrize(("time_us", "served"), [(13.0, 1), (14.0, 0)])
def test_both_passes_and_the_copy_of_the_logits_must_beat_pytorchs_40_us(time_us, served):
    run = partial(step, *drawn("cpu"))
    keep(*winners("cpu", recorded("cpu", run)[1], time_us))
    pretune.torch.enable(device="cpu", hand_back=False)
    run()
    assert pretune.torch.stats()["served"] == served


@on_each_device
def test_autocast_gives_an_f32_loss(device):
    logits, target = drawn(device, dtype=torch.bfloat16)

    def run():
        with torch.autocast(device, torch.bfloat16):
            loss = cross_entropy(logits, target)
        return loss, torch.autograd.grad(loss, logits)

    assert check_calls(device, run, 1, 2e-2)[0].dtype == torch.float32


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_peak_memory_does_not_rise(autocast):
    logits, target = drawn("cuda", (512, 8192), torch.bfloat16)

    def peak():
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", torch.bfloat16, autocast):
            loss = cross_entropy(logits, target)
        torch.autograd.grad(loss, logits)
        return torch.cuda.max_memory_allocated()

    with serving("cuda", peak) as theirs:
        assert peak() <= theirs
    assert pretune.torch.stats()["served"] == 1
