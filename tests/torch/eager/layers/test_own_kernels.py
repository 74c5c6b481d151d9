"""A library's launch costs the host more than that of our own kernel."""

import pytest
import torch
from msgspec.structs import replace
from torch import nn

import pretune.torch
from pretune.ops.conv.kernels import implicit
from tests.support import records
from tests.support.kernels import plan_of
from tests.support.pytorch import recorded, through_gates_alone, winners
from tests.support.tuning import keep


@pytest.mark.gpu
@pytest.mark.parametrize("is_ours", [False, True])
@torch.no_grad()
def test_only_our_own_kernel_is_served_for_a_small_gain(is_ours):
    layer = nn.Conv2d(32, 32, 3, padding=1, bias=False).to("cuda", torch.half, memory_format=torch.channels_last)
    x = torch.randn(1, 32, 7, 7).to("cuda", torch.half, memory_format=torch.channels_last)
    theirs, (problem,) = recorded("cuda", lambda: layer(x))
    library = winners("cuda", [problem])[0].record
    plans = [plan_of("implicit", implicit.configs(problem)[0])] * is_ours + [library.heuristic]
    keep(records.tuned(problem, library.target, plans, 6.0, baseline=replace(records.BASELINE, time_us=8.0)))
    pretune.torch.enable()
    through_gates_alone()
    torch.testing.assert_close(layer(x), theirs, atol=2e-3, rtol=2e-3)
    assert pretune.torch.stats()["served"] == is_ours
