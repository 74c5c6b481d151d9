"""Served resizing and adaptive pooling have PyTorch's values where its kernels have rules of their own."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from tests.support.opinfo import check
from tests.support.opinfo_cases import LAYOUTS, Case, Sample, Source
from tests.support.pytorch import DEVICES, recorded

on_each_device = pytest.mark.parametrize("device", DEVICES)


def compared(device, calls):
    samples = [Sample(str(call), {"gradients": call}, (x,), {}) for call, x in calls]
    report = check(device, Source("resize"), [Case(sample, "gradients", "f32") for sample in samples])
    assert not report.mismatches
    return report.served


@on_each_device
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
def test_a_scale_that_pytorch_may_pass_over_is_left_to_it(device, mode):
    calls = [partial(functional.interpolate, scale_factor=scale, mode=mode) for scale in (1.0, 1.1, 2.1, 2.0)]
    assert compared(device, [(call, torch.randn(2, 3, 8)) for call in calls]).total() == 2


@on_each_device
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_sizes_at_which_rounding_picks_the_nearest_element(device, mode):
    sizes = [(2, 82), (14, 46), (26, 22), (6, 74), (10, 3)]
    sizes += [(old, new) for old in range(2, 30, 3) for new in range(1, 60, 4)][:: 1 if device == "cpu" else 3]
    calls = [(partial(functional.interpolate, size=new, mode=mode), torch.randn(1, 2, old)) for old, new in sizes]
    forward, backward = compared(device, calls).values()
    assert 0 < backward < forward


@on_each_device
@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("name", ["nearest", "linear", "max", "avg"])
def test_channels_last_results_lie_as_pytorchs(device, axes, name):
    mode = ("bilinear", "trilinear")[axes - 2] if name == "linear" else name
    resize = partial(functional.interpolate, size=8, mode=mode)
    call = partial(getattr(functional, f"adaptive_{name}_pool{axes}d"), output_size=3) if len(name) == 3 else resize

    def run(x):
        y = call(x)
        if y.requires_grad:
            y.register_hook(lambda dy: dy.movedim(1, -1).contiguous().movedim(-1, 1))
        return y

    served = compared(device, [(run, LAYOUTS["channels last"](torch.randn(2, 8, *[4] * axes)))])
    assert served.total() == 2 or (device, axes, name) == ("cpu", 3, "avg")


@on_each_device
@pytest.mark.filterwarnings("ignore:.*deterministic")
def test_in_deterministic_mode_gradients_that_pytorch_refuses_are_left_to_it(device):
    def run():
        y = functional.interpolate(torch.ones(1, 2, 4, device=device, requires_grad=True), 8)
        y = torch.ops.aten.upsample_linear1d(y, [16], False)
        functional.adaptive_avg_pool1d(y, 3).sum().backward()

    torch.use_deterministic_algorithms(True, warn_only=True)
    assert [each.mode for each in recorded(device, run)[1] if each.direction == "backward"] == ["nearest"]
