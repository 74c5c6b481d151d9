"""Served norms are as right as PyTorch's."""

from functools import partial
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional

import pretune.torch
from pretune.runtime.executor import Executor
from pretune.schema.errors import PlanError
from tests.support.opinfo import check
from tests.support.opinfo_cases import LAYOUTS, Case, Sample, Source
from tests.support.pytorch import DEVICES, assert_same, check_calls, serving

on_each_device = pytest.mark.parametrize("device", DEVICES)
SHAPE = (4, 8, 6, 4)
LAYERS = {
    "batch": partial(nn.BatchNorm2d, 8),
    "instance": partial(nn.InstanceNorm2d, 8, affine=True, track_running_stats=True),
    "group": partial(nn.GroupNorm, 2, 8),
    "layer": partial(nn.LayerNorm, (6, 4)),
}


def drawn(device, shape=SHAPE, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def step(layer, x):
    y = layer(x := x.detach().requires_grad_())
    weights = [each for each in layer.parameters() if each.requires_grad]
    return y, torch.autograd.grad(y, [x, *weights], drawn(x.device, y.shape, 1).to(y.dtype)), list(layer.buffers())


def batch_norm(training, x):
    """As under autocast, its weights are f32."""
    wide = torch.promote_types(x.dtype, torch.float32)
    layer = nn.BatchNorm1d(x.shape[1], device=x.device, dtype=wide)
    return functional.batch_norm(x, *list(layer.buffers())[:2], *layer.parameters(), training)


@on_each_device
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("shape", [(4, 8), (4, 8, 6), SHAPE, (4, 8, 1, 1), (4, 1, 6, 4), (2, 8, 3, 2, 4)], ids=str)
def test_a_batch_norm_has_pytorchs_strides_in_each_layout_and_mode(device, shape, dtype):
    samples = [
        Sample(str(training), {"gradients": partial(batch_norm, training)}, (LAYOUTS[layout](drawn("cpu", shape)),), {})
        for layout, training in product(["as given", "channels last"], [True, False])
    ]
    report = check(device, Source("batch_norm", compound=True), [Case(each, "gradients", dtype) for each in samples])
    assert not report.mismatches and report.served.total() >= 4


@on_each_device
@pytest.mark.parametrize("kind", LAYERS)
def test_data_far_from_zero_keeps_its_variance(device, kind):
    x = drawn(device) + 1000
    exact = step(LAYERS[kind](device=device, dtype=torch.float64), x.double())
    with serving(device, run := lambda: step(LAYERS[kind](device=device), x)):
        y, (dx, *_), _ = run()
    assert pretune.torch.stats()["served"] == 2
    assert_same((y.double(), dx.double()), (exact[0], exact[1][0]), 1e-3)


@on_each_device
@pytest.mark.parametrize("kind", LAYERS)
def test_a_nan_stays_within_its_own_statistics(device, kind):
    x = drawn(device)
    x[1, 2, 3, 0] = torch.nan
    y, _, _ = check_calls(device, lambda: step(LAYERS[kind](device=device), x), 2)
    assert y.isnan().sum() == {"batch": 96, "instance": 24, "group": 96, "layer": 24}[kind]


@on_each_device
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_either_pass_can_be_pytorchs(device, kind, direction):
    def run():
        return step(LAYERS[kind](device=device), drawn(device))

    check_calls(device, run, 1, wanted=lambda problem: problem.direction == direction)


@on_each_device
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("frozen", ["weight", "bias", "weight bias"])
def test_frozen_weights(device, kind, frozen):
    def run():
        layer = LAYERS[kind](device=device)
        for name in frozen.split():
            getattr(layer, name).requires_grad_(False)
        return step(layer, drawn(device))

    check_calls(device, run, 2)


@on_each_device
@pytest.mark.parametrize("momentum", [0.3, None])
def test_running_statistics_follow_each_step_once_and_serve_evaluation(device, momentum):
    def run():
        layer = nn.BatchNorm2d(8, eps=0.01, momentum=momentum, device=device)
        for seed in range(3):
            layer(drawn(device, seed=seed) * 2 + seed)
        return step(layer.eval(), drawn(device))

    check_calls(device, run, 5)


@on_each_device
def test_running_statistics_are_updated_once_if_the_plan_fails(device, monkeypatch):
    def fail(*_, **__):
        raise PlanError("it does not launch")

    with serving(device, run := lambda: step(nn.BatchNorm2d(8, device=device), drawn(device))) as theirs:
        monkeypatch.setattr(Executor, "launch", fail)
        assert_same(run(), theirs, 1e-5)
    assert pretune.torch.stats()["served"] == 0


@on_each_device
def test_a_lazy_copy_of_the_running_statistics_keeps_its_values(device):
    def run():
        layer = nn.BatchNorm2d(8, device=device)
        before = torch._lazy_clone(layer.running_mean)
        return layer(drawn(device)), layer.running_mean, before

    assert not check_calls(device, run, 1)[-1].any()


@on_each_device
def test_one_value_to_a_channel(device):
    x = drawn(device, (1, 8, 1, 1))

    def run():
        with pytest.raises(ValueError, match="more than 1 value per channel"):
            nn.BatchNorm2d(8, device=device)(x)
        return nn.BatchNorm2d(8, device=device).eval()(x), nn.LayerNorm(1, device=device)(x)

    check_calls(device, run, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("build", [partial(nn.LayerNorm, 4096), partial(nn.BatchNorm1d, 4096)], ids=["layer", "batch"])
def test_more_elements_than_an_int32_counts(build):
    rows = drawn("cuda", (8, 4096)).bfloat16()
    x, layer = rows.repeat((1 << 16) + 1, 1), build(device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    with serving("cuda", run := lambda: layer(x)[-8:].clone()):
        ours = run()
    assert pretune.torch.stats()["served"] == 1
    assert_same(ours, layer(rows), 2e-2)
