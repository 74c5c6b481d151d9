"""PyTorch's own samples of the served operators pass, with plans served."""

import subprocess
import sys
from pathlib import Path

import pytest

SAMPLED = [
    *("mm", "bmm", "addmm", "baddbmm", "matmul", "nn.functional.linear"),
    *(f"nn.functional.conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)),
    *(f"nn.functional.{kind}_pool{axes}d" for kind in ("max", "avg") for axes in (1, 2, 3)),
]
ATTENTION = ["nn.functional.scaled_dot_product_attention"]
GPU_PARTS = 6  # a GPU compiles a kernel for many samples


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "names", "part", "parts"),
    [
        ("cpu", SAMPLED + ATTENTION, 0, 1),
        *(pytest.param("cuda", SAMPLED, part, GPU_PARTS, marks=pytest.mark.gpu) for part in range(GPU_PARTS)),
        pytest.param("cuda", ATTENTION, 0, 1, marks=pytest.mark.gpu),
    ],
)
def test_pytorchs_own_samples(device, names, part, parts):
    """In a process of its own, because importing OpInfo changes PyTorch's global settings."""
    command = [sys.executable, "-m", "tests.support.opinfo", device, ",".join(names), str(part), str(parts)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    print(done.stdout)
