"""`pretune compare`. On the CPU the programs keep a clock of their own, so that the right figures are known."""

import json
import sys

import pytest

from pretune import Gemm
from tests.support.pytorch import winners
from tests.support.redis_server import free_port
from tests.support.tuning import keep

LAYER = Gemm(dtype="f32", m=64, n=16, k=32, trans_b=True)

# A step takes 100 ms while `mm` is overridden and 125 ms while not. The first takes 2 s and 1 s more, and the ten
# after it are slow too, as is the one after a switch.
CLOCKED = """
import itertools, os, sys, time
now = 0.0
time.perf_counter = lambda: now
import torch
torch.set_num_threads(1)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
model, was_on = torch.nn.Linear(32, 16, bias=False), None
now += 5
for step in range(int(sys.argv[1])):
    model(torch.ones(64, 32))
    on = "registration.py" in torch._C._dispatch_dump("aten::mm")
    now += (0.1 if on else 0.125) + ((2 if on else 1) if step == 0 else 0.5 * (step < int(sys.argv[2]) or on != was_on))
    was_on = on
    if "RANK" in os.environ:
        torch.distributed.barrier()
    print("a step")
"""

ON_GPU = """
import sys, torch
model, x = torch.nn.Linear(32, 16, bias=False).cuda(), torch.ones(64, 32, device="cuda")
optimizer, ballast = torch.optim.SGD(model.parameters(), 1e-6), torch.empty(1 << 28, dtype=torch.uint8, device="cuda")

def step():
    model(x).sum().backward()
    torch.cuda._sleep(20_000_000)  # cycles: at least 5 ms, of which the host sees nothing unless it waits
    optimizer.step()

if sys.argv[1] == "graph":
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    step = graph.replay
for _ in range(int(sys.argv[2])):
    step()
"""


def compare(lab, code, *arguments, launcher=(), options=("--device", "cpu", "--json")):
    (lab.folder / "program.py").write_text(code)
    command = lab.run(
        "compare", "--starts", 1, *options, "--", sys.executable, *launcher, lab.folder / "program.py", *arguments
    )
    assert command.returncode == 0 and "Traceback" not in command.output, command.output
    return json.loads(command.output.splitlines()[-1]) if "--json" in options else command.output


def times(row):
    return pytest.approx((row["on_ms"], row["off_ms"]))


def test_an_endless_program_is_timed_both_ways_after_its_warm_up(lab):
    keep(*winners("cpu", [LAYER]))
    result = compare(lab, CLOCKED, 10**9, 11)
    assert [times(result[row]) for row in ("step", "first_step", "start_up")] == [
        (100, 125),
        (2100, 1125),
        (7100, 6125),
    ]
    assert (result["step"]["samples"], result["step"]["verdict"]) == (10, "faster")
    assert result["first_step"]["verdict"] == "noise unknown"
    assert (result["marker"], result["interleaved"], result["notes"]) == ("the module Linear", True, [])
    assert result["calls"]["served"] >= 60 and result["on_peak_bytes"] is None


def test_a_short_program_is_timed_in_separate_runs(lab):
    output = " ".join(compare(lab, CLOCKED, 7, 3, options=("--device", "cpu")).split())
    assert "step 125.000 ms 100.000 ms 1.250x noise unknown" in output
    assert "only 6 steps were seen" in output and "record and tune the program first" in output


def test_ranks_are_never_switched_and_end_together(lab):
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1")
    result = compare(lab, CLOCKED, 10**9, 11, launcher=(*torchrun, "--master-port", free_port()))
    assert (result["processes"], result["interleaved"], times(result["step"])) == (2, False, (100, 125))


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("pass", "found no steps"),
        ("raise SystemExit(3)", "the program failed with status 3 with pretune"),
        (
            "import torch, pretune.torch; pretune.torch.enable(device='cpu'); m = torch.nn.Identity(); m(m(0))",
            "the program turns pretune on or off itself",
        ),
    ],
)
def test_what_cannot_be_compared_is_said(lab, code, reason):
    command = lab.run("compare", "--device", "cpu", "--", sys.executable, "-c", code)
    assert command.returncode == 1 and reason in command.output, command.output


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["eager", "graph"])
def test_the_gpus_time_and_memory_are_measured_and_graphs_are_not_switched(lab, kind):
    keep(*winners("cuda", [LAYER]))
    result = compare(lab, ON_GPU, kind, 120, options=("--json",))
    assert result["marker"] == ("the optimizer SGD" if kind == "eager" else "a CUDA graph of the optimizer SGD")
    assert result["interleaved"] == (kind == "eager") and result["calls"]["served"] > 0
    assert min(result["step"]["on_ms"], result["step"]["off_ms"]) > 5
    assert min(result["on_peak_bytes"], result["off_peak_bytes"]) > 1 << 28
