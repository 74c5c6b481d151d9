"""No timing is taken while another process uses the GPU."""

import subprocess
import sys

import pytest

from pretune.search.contract import DeviceBusy, SearchOptions
from pretune.search.measure.devices import open_profiler
from pretune.search.tuning import tune
from tests.support.cases import MATRICES

BUSY = """
import cupy
x = cupy.ones(1 << 26, "f4")
print(int(x.sum()), flush=True)
while True:
    for _ in range(100):
        x *= 1
    cupy.cuda.Device().synchronize()
"""

pytestmark = pytest.mark.gpu


def test_a_search_refuses_a_busy_gpu():
    profiler = open_profiler(0)
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            with pytest.raises(DeviceBusy, match="another process"):
                tune(MATRICES, profiler, SearchOptions("quick"), lambda step: None)
        finally:
            other.kill()


def test_only_real_throttling_counts():
    from pretune.search.measure.throttling import describe

    assert describe(0x1 | 0x4) == ""  # idle, and at the ordinary power cap
    assert describe(0x4 | 0x20) == "too hot"
