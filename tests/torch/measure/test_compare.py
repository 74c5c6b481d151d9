"""`pretune compare`. On the CPU the programs keep a clock of their own, so that the right figures are known."""

import json
import sys

import pytest

from pretune import Gemm
from tests.support.pytorch import winners
from tests.support.redis_server import free_port
from tests.support.tuning import keep

LAYER = Gemm(dtype="f32", m=64, n=16, k=32, trans_b=True)

# A step takes 100 ms while `mm` is overridden and 125 ms while not. The first takes 2 s and 1 s more, and the two
# after it are slow too, as is the one after a switch. Each step logs 1 if it was overridden, and 0 if not.
CLOCKED = """
import os, sys, threading, time
now = 0.0
time.perf_counter = lambda: now
import torch
torch.set_num_threads(1)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(32, 16, bias=False)
now += 5

def loop():
    global now
    was_on, log = None, open(f"{sys.argv[0]}.{os.getpid()}.steps", "w")
    try:
        for step in range(int(sys.argv[1])):
            model(torch.ones(64, 32))
            on = "registration.py" in torch._C._dispatch_dump("aten::mm")
            now += (0.1 if on else 0.125) + (1 + on if step == 0 else 0.5 * (step < 3 or on != was_on))
            was_on = on
            if "RANK" in os.environ:
                torch.distributed.barrier()
            log.write(str(int(on)))
    finally:
        log.write(" and a checkpoint")
        log.close()

threading.Thread(target=loop).start() if "thread" in sys.argv else loop()
"""
SWITCHED = "111111" + "00" + "00111" + "11000" + "0011111000" * 3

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
    command = lab.run("compare", *options, "--", sys.executable, *launcher, lab.folder / "program.py", *arguments)
    assert command.returncode == 0 and "Traceback" not in command.output, command.output
    return json.loads(command.output.splitlines()[-1]) if "--json" in options else " ".join(command.output.split())


def steps_taken(lab):
    """By each process that was started."""
    return sorted(path.read_text() for path in lab.folder.glob("*.steps"))


def times(row):
    return pytest.approx((row["on_ms"], row["off_ms"]))


def test_an_endless_program_is_started_once_and_timed_both_ways(lab):
    keep(*winners("cpu", [LAYER]))
    result = compare(lab, CLOCKED, 10**9)
    assert steps_taken(lab) == [SWITCHED] and len(SWITCHED) == 48
    assert (times(result["step"]), result["step"]["samples"], result["step"]["verdict"]) == ((100, 125), 8, "faster")
    assert (result["marker"], result["interleaved"], result["first_step"]) == ("the module Linear", True, None)
    assert result["calls"]["served"] == SWITCHED.count("1") and "--starts" in result["notes"][0]


def test_further_starts_time_the_first_step(lab):
    keep(*winners("cpu", [LAYER]))
    result = compare(lab, CLOCKED, 10**9, options=("--device", "cpu", "--json", "--starts", 1))
    assert steps_taken(lab) == ["0" * 8, SWITCHED, "1" * 8]
    assert (times(result["first_step"]), times(result["start_up"])) == ((2100, 1125), (7100, 6125))
    assert (result["first_step"]["verdict"], result["notes"]) == ("noise unknown", [])


def test_it_stops_early_if_nothing_is_served(lab):
    output = compare(lab, CLOCKED, 10**9, options=("--device", "cpu", "--starts", 3))
    assert steps_taken(lab) == ["1" * 6] and "No call was served in 6 steps: record and tune" in output


def test_a_program_that_cannot_be_switched_is_not_started_again_unasked(lab):
    keep(*winners("cpu", [LAYER]))
    result = compare(lab, CLOCKED, 10**9, "thread")
    assert steps_taken(lab) == ["1" * 6] and (result["step"], result["interleaved"]) == (None, False)
    assert "threads other than the main one" in result["notes"][0] and "--starts" in result["notes"][0]


def test_a_short_program_is_timed_in_separate_starts(lab):
    keep(*winners("cpu", [LAYER]))
    output = compare(lab, CLOCKED, 7, options=("--device", "cpu", "--starts", 1))
    assert "step 125.000 ms 100.000 ms 1.250x noise unknown" in output and "only 6 steps were seen" in output


def test_a_program_whose_steps_change_is_still_ended(lab):
    keep(*winners("cpu", [LAYER]))
    code = """
import torch
model = torch.nn.Linear(32, 16, bias=False)
while True:
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(7):
        model(torch.ones(64, 32))
        optimizer.step()
"""
    assert "the optimizer SGD #2 took over" in compare(lab, code)["notes"][0]


def test_ranks_switch_and_end_together(lab):
    keep(*winners("cpu", [LAYER]))
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--max-restarts", 3, "--master-addr", "127.0.0.1")
    result = compare(lab, CLOCKED, 10**9, launcher=(*torchrun, "--master-port", free_port()))
    assert steps_taken(lab) == [SWITCHED] * 2
    assert (result["processes"], result["interleaved"], times(result["step"])) == (2, True, (100, 125))


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("pass", "no process was hooked"),
        ("import torch", "found no steps"),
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
    keep(*winners("cuda", [LAYER], pytorch_us=2000.0))
    result = compare(lab, ON_GPU, kind, 120, options=("--json", *("--starts", 1) * (kind == "graph")))
    assert result["marker"] == ("the optimizer SGD" if kind == "eager" else "a CUDA graph of the optimizer SGD")
    assert result["interleaved"] == (kind == "eager") and result["calls"]["served"] > 0
    assert min(result["step"]["on_ms"], result["step"]["off_ms"]) > 5
    assert min(result["on_peak_bytes"], result["off_peak_bytes"]) > 1 << 28
