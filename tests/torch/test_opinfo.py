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
GPU_PARTS = 12  # a GPU compiles a kernel for most samples


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "part", "parts"),
    [("cpu", 0, 1), *(pytest.param("cuda", part, GPU_PARTS, marks=pytest.mark.gpu) for part in range(GPU_PARTS))],
)
def test_pytorchs_own_samples(device, part, parts):
    """In a process of its own, because importing OpInfo changes PyTorch's global settings."""
    command = [sys.executable, "-m", "tests.support.opinfo", device, ",".join(SAMPLED), str(part), str(parts)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    print(done.stdout)
