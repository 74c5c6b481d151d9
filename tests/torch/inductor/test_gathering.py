"""The gradient of a compiled linear resize, which a plan gathers where that beats Inductor's atomic adds."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.functional import interpolate

import pretune.torch
from pretune.torch import control
from tests.support.pytorch import DEVICES, assert_same, recorded, through_gates_alone, winners
from tests.support.tuning import keep

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # torch.compile's own
RESIZES = {
    "doubled": (nn.Upsample(scale_factor=2, mode="bilinear"), (2, 8, 5, 6)),
    "by an uneven scale": (partial(interpolate, scale_factor=(1.7, 2.6), mode="bilinear"), (2, 8, 5, 6)),
    "by a recomputed scale": (nn.Upsample(None, 1.7, "bilinear", recompute_scale_factor=True), (2, 8, 5, 6)),
    "to a size, with corners": (nn.Upsample((7, 3, 9), mode="trilinear", align_corners=True), (2, 8, 3, 4, 5)),
    "along one axis": (nn.Upsample(scale_factor=3, mode="linear"), (2, 8, 16)),
}


@pytest.fixture(autouse=True)
def slow_adds(monkeypatch):
    """So that Inductor is taken to need 77 us for the doubled images."""
    monkeypatch.setattr("pretune.torch.operators.resize._ADDS_PER_US", 100)


def step_of(resize, x, **options):
    x, model = x.requires_grad_(), lambda x: torch.cat([resize(x.sin()).mul_(2), resize(x.detach())], 1)
    compiled = torch.compile(model, **options)

    def step(model=compiled):
        y = model(x)
        return y.detach().clone(), torch.autograd.grad(y, x, y.detach().cos())[0].clone()

    return step, step(model)


def plan(device, step, time_us=10.0, **options):
    (problem,) = recorded(device, step)[1]
    keep(*winners(device, [problem], time_us))
    pretune.torch.enable(device=device, **{"hand_back": False} | options)
    through_gates_alone()
    return problem


def served():
    return pretune.torch.stats()["served"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", RESIZES)
def test_the_gradient_is_recorded_and_then_served(device, name):
    resize, shape = RESIZES[name]
    step, eager = step_of(resize, torch.randn(shape, device=device))
    problem = plan(device, step)
    assert_same(step(), eager, 1e-4)
    assert (problem.op, problem.direction, served()) == ("resize", "backward", 1)


@pytest.mark.parametrize("device", DEVICES)
def test_channels_last_under_autocast(device):
    x = torch.randn(2, 16, 5, 6, device=device, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16):
        step, _ = step_of(RESIZES["doubled"][0], x)
        inductors, _ = recorded(device, step)  # on a GPU it keeps bf16, where the eager call gives f32
        assert plan(device, step).layout == "channels_last"
        assert_same(step(), inductors, 5e-2)
    assert served() == 1


def test_switched_off_it_is_inductors_own_kernel_and_each_graph_is_compiled_once():
    step, eager = step_of(RESIZES["doubled"][0], torch.randn(2, 8, 5, 6))
    plan("cpu", step)
    for on in (True, False, True, False):
        control.current.switch(on=on)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert_same(step(), eager, 1e-4)
        names = {event.name for event in profile.events()}
        assert ("pretune::resize_gradient" in names) == on and "aten::upsample_bilinear2d_backward" not in names
    assert served() == 2 and counters["aot_autograd"]["total"] == 2


def test_a_backward_pass_after_disable_is_still_right():
    x = torch.randn(2, 8, 5, 6, requires_grad=True)
    resize = torch.compile(RESIZES["by an uneven scale"][0])
    theirs = torch.autograd.grad(y := RESIZES["by an uneven scale"][0](x), x, dy := torch.randn_like(y))
    plan("cpu", lambda: resize(x))
    y = resize(x)
    pretune.torch.disable()
    assert_same(torch.autograd.grad(y, x, dy), theirs, 1e-4)


@pytest.mark.parametrize(("time_us", "options"), [(80.0, {}), (60.0, {"hand_back": True})], ids=["slower", "too short"])
def test_a_plan_must_beat_inductor_and_repay_the_host(time_us, options):
    step, eager = step_of(RESIZES["doubled"][0], torch.randn(2, 8, 5, 6))
    plan("cpu", step, time_us, **options)
    assert_same(step(), eager, 1e-4)
    assert [pretune.torch.stats()[name] for name in ("served", "passed")] == [0, 1]
    assert counters["aot_autograd"]["total"] == 1


@pytest.mark.parametrize(
    ("resize", "options"),
    [
        (nn.Upsample(scale_factor=2), {}),
        (partial(interpolate, scale_factor=0.5, mode="bilinear", antialias=True), {}),
        (RESIZES["doubled"][0], {"dynamic": True}),
    ],
    ids=["nearest", "antialiased", "dynamic"],
)
def test_what_is_left_to_inductor(resize, options):
    step, eager = step_of(resize, torch.randn(2, 8, 6, 4), **options)
    ours, problems = recorded("cpu", step)
    assert_same(ours, eager, 1e-4)
    assert not problems


@pytest.mark.gpu
def test_reduce_overhead_captures_the_plan():
    step, eager = step_of(RESIZES["doubled"][0], torch.randn(2, 8, 5, 6, device="cuda"), mode="reduce-overhead")
    plan("cuda", step)
    for _ in range(5):
        assert_same(step(), eager, 1e-4)
    assert served() >= 2 and not counters["inductor"]["cudagraph_skips"]
