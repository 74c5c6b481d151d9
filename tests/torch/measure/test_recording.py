"""`pretune run --record`. Each case poses a GEMM with an m of its own, so that one program can hold many."""

import json
import sys

import pytest

from pretune.programs.call_log import read_call_logs
from pretune.programs.handover import Orders
from pretune.programs.program import UserProgram, finished_run

PRELUDE = """
import multiprocessing, os, resource, signal, sys, torch
from torch import nn
torch.set_num_threads(1)

def multiply(m, times=20):
    for _ in range(times):
        torch.ones(m, 4) @ torch.ones(4, 4)

def forked(function, *arguments):
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join()
"""

ENDINGS = """
def in_pool(m):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(multiply, [m] * 3)

def killed(m, number):
    multiply(m)
    os.kill(os.getpid(), number)

in_pool(2)
multiply(3)
in_pool(3)
forked(killed, 4, signal.SIGTERM)
forked(killed, 5, signal.SIGKILL)
import pretune.torch
pretune.torch.enable(device="cpu")
multiply(6)
os.execv(sys.executable, [sys.executable, "-c", "import torch; torch.ones(6, 4) @ torch.ones(4, 4)"])
"""

LOOPS = """
class Model(nn.Module):
    def __init__(self, m, size=2):
        super().__init__()
        self.m, self.inner = m, nn.LayerNorm(size)

    def forward(self, x=None):
        multiply(self.m, 1)
        return self.inner(self.inner(torch.ones(self.inner.weight.shape))).sum()

def train(model, steps, batches=1, optimizers=1):
    optimizers = [torch.optim.SGD(model.parameters()) for _ in range(optimizers)]
    for _ in range(steps):
        for optimizer in optimizers:
            for _ in range(batches):
                model().backward()
            optimizer.step()

def infer(m):
    model, encoder = Model(m), Model(99, size=50)
    encoder()
    for _ in range(9):
        nn.ReLU()(model(nn.Identity()(0)))

def validate_first(m):
    model = Model(m)
    torch.optim.SGD(model.parameters())
    for _ in range(8):
        model()
    train(model, 9)

def one_after_another(m):
    for model in (Model(m), Model(m, size=9)):
        for _ in range(3):
            model()

def compiled(m):
    graphs = []
    model = torch.compile(nn.Sequential(Model(m)), backend=lambda made, _: graphs.append(made) or made, fullgraph=True)
    try:
        for _ in range(9):
            model(None)
    finally:
        print("compiled", len(graphs), "graph", file=sys.stderr)

def load(m):
    class Images(list):
        transform = Model(m)
        def __getitem__(self, index):
            return self.transform().detach()
    assert len(list(torch.utils.data.DataLoader(Images(range(9)), num_workers=1))) == 9

import torch._dynamo
forked(train, Model(2), 9, 3)
forked(train, Model(3), 9, 1, 2)
forked(infer, 4)
forked(validate_first, 5)
forked(one_after_another, 6)
forked(compiled, 7)
forked(load, 8)
forked(multiply, 9)
"""


def record(lab, code, *options):
    path = lab.folder / "seen.jsonl"
    command = lab.run("run", "--device", "cpu", "--record", path, *options, "--", sys.executable, "-c", PRELUDE + code)
    assert command.returncode == 0 and "Traceback" not in command.output, command.output
    return command.output, {line["m"]: line for line in map(json.loads, path.read_text().splitlines())}


def test_no_call_is_lost_however_a_process_ends(lab):
    _, lines = record(lab, ENDINGS)
    assert {m: line["count"] for m, line in lines.items()} == {2: 60, 3: 80, 4: 20, 5: 20, 6: 21}
    assert all("steps" not in line and line["processes"] > 1 for line in lines.values())


@pytest.mark.slow
def test_steps_are_found_in_loops_of_many_kinds(monkeypatch, capfd):
    monkeypatch.setattr("pretune.programs.program.GRACE_S", 600)  # the children are ended, and the parent goes on
    program = UserProgram([sys.executable, "-c", PRELUDE + LOOPS], {"device": "cpu"})
    with finished_run(program, Orders(most_steps=5), record=True) as finished:
        logs = read_call_logs(finished.folder)
    output = capfd.readouterr().err
    assert "Traceback" not in output and "Warning" not in output, output
    found = {
        problem.m: (count, log.steps, log.steps and log.marker) for log in logs for problem, count in log.calls.items()
    }
    assert found == {
        2: (15, 5, "the optimizer SGD"),
        3: (10, 5, "the optimizer SGD #2"),
        4: (5, 5, "the module Model #2"),
        99: (1, 5, "the module Model #2"),
        5: (13, 5, "the optimizer SGD"),
        6: (6, 0, 0),
        7: (5, 5, "the module OptimizedModule"),
        8: (9, 0, 0),
        9: (20, 0, 0),
    }
    assert "compiled 1 graph" in output


def test_an_endless_program_ends_cleanly_and_an_earlier_recording_is_kept(lab):
    (lab.folder / "seen.jsonl").write_text("earlier\n")
    endless = """
model = nn.Linear(4, 4)
try:
    while True:
        model(torch.ones(7, 4)).sum().backward()
finally:
    multiply(9)
    print("cleaned up")
"""
    output, lines = record(lab, endless, "--steps", 3)
    assert [(line["count"], line["steps"], line["processes"]) for line in lines.values()] == [(3, 3, 1)] * 2
    assert "cleaned up" in output and "seen.jsonl was replaced" in output
    assert (lab.folder / ".seen.jsonl.previous").read_text() == "earlier\n"


def test_a_full_disk_costs_only_the_new_problems_and_is_said(lab):
    code = """
multiply(2)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
multiply(3), multiply(2), forked(multiply, 4)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
"""
    output, lines = record(lab, code)
    assert {m: line["count"] for m, line in lines.items()} == {2: 40}
    assert "the recording is incomplete" in output
