"""`pretune try`, on programs that know nothing of pretune."""

import json
import shlex
import signal
import sys

import pytest
from msgspec.structs import replace

from pretune import Gemm
from pretune.cache.home import open_home
from pretune.workloads import read_workloads
from tests.support.faults.sitecustomize import HELD
from tests.support.fleet import descendants, running
from tests.support.programs import need_module
from tests.support.redis_server import eventually, free_port

need_module("torch")

from tests.support.pytorch import DEVICES, winners  # noqa: E402
from tests.support.tuning import keep  # noqa: E402

# Its arguments: the device, the steps, and the rows of its input. It logs its start, its steps and its checkpoint.
PROGRAM = """
import os, sys, time, torch
torch.set_num_threads(1)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
device, steps, rows = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
model, log = torch.nn.Linear(32, 16, bias=False).to(device), open(f"{sys.argv[0]}.{os.getpid()}.log", "w")
try:
    for step in range(steps):
        model(torch.ones(rows, 32, device=device)).tanh()
        time.sleep(0.01)
        log.write(".")
finally:
    log.write("checkpoint")
    log.close()
"""


def layer(rows):
    return Gemm(dtype="f32", m=rows, n=16, k=32, trans_b=True)


def start(lab, *options, device="cpu", steps=1000, rows=64, launcher=()):
    (program := lab.folder / "program.py").write_text(PROGRAM)
    command = sys.executable, *launcher, program, device, steps, rows
    return lab.start("try", "--device", device, "--effort", "quick", *options, "--", *command, PRETUNE_BASELINE="auto")


def result(command):
    assert command.wait(180) == 0 and "Traceback" not in command.output, command.output
    return json.loads(command.output.splitlines()[-1])


def logs(lab):
    return [path.read_text() for path in lab.folder.glob("program.py.*.log")]


@pytest.mark.parametrize("device", DEVICES)
def test_one_start_is_recorded_tuned_and_timed_and_saves_no_checkpoint(lab, device, pretune_home):
    found = result(command := start(lab, "--json", device=device))
    assert logs(lab) == ["." * 54]
    assert [(item.problem, item.per_step) for item in read_workloads([found["workload"]]).items] == [(layer(64), 1)]
    with open_home(pretune_home) as plans:
        assert [known.records for known in plans.targets()] == [1]
    parts = found["gpu_time"]
    assert parts["made_faster"]["problems"] + parts["at_limit"]["problems"] == 1 and found["calls"]["missed"] == 0
    assert parts["made_faster"]["ms"] + parts["at_limit"]["ms"] > 0 < parts["not_covered_ms"]
    assert command.output.index("little can be gained") < command.output.index(": 1 job, about")


def test_plans_that_are_stored_while_the_ranks_are_held_are_served(lab):
    lab.switch("hold")
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port"
    command = start(lab, "--json", rows=HELD, launcher=(*torchrun, free_port()))
    eventually(lambda: lab.searches(HELD) or command.poll() is not None, 180)
    [winner] = winners("cpu", [layer(HELD)])
    keep(replace(winner, record=replace(winner.record, evidence=replace(winner.record.evidence, effort="exhaustive"))))
    lab.switch("hold", False)
    found = result(command)
    assert (found["processes"], found["step"]["samples"], found["interleaved"]) == (2, 8, True)
    assert found["calls"]["served"] > 0 and found["gpu_time"]["made_faster"]["problems"] == 1
    assert logs(lab) == ["." * 54] * 2


def test_a_program_that_ends_early_is_still_tuned(lab):
    command = start(lab, steps=3)
    assert command.wait(180) == 0 and logs(lab) == ["...checkpoint"]
    assert "No step was timed, since only 2 steps were seen" in command.output and len(lab.searches(64)) == 1


def test_too_little_memory_is_said_with_the_command_that_tunes_without_the_program(lab):
    lab.switch("short")
    found = result(start(lab, "--json"))
    assert any("leaves too little GPU memory for 1 problem" in note for note in found["notes"])
    assert shlex.split(found["next"]) == ["pretune", "tune", found["workload"], "--device", "cpu"]
    assert (found["step"], found["gpu_time"]["not_tuned"]["problems"]) == (None, 1)


def test_an_interrupt_while_tuning_ends_the_program_with_no_checkpoint(lab):
    lab.switch("hold")
    command = start(lab, rows=HELD)
    eventually(lambda: lab.searches(HELD), 180)
    family = descendants(command.pid)
    command.send_signal(signal.SIGINT)
    assert command.wait(60) == 130 and not any(map(running, family)) and logs(lab) == ["." * 6]
