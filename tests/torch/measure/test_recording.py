"""`pretune run --record`. Each case poses a GEMM with an m of its own, so that one program can hold many."""

import json
import re
import sys
from pathlib import Path

import pytest

from pretune.programs.call_log import read_call_logs
from pretune.programs.handover import Orders
from pretune.programs.processes import is_alive
from pretune.programs.program import UserProgram, started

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
    for _ in range(9):
        model(None)
        print("compiled", len(graphs), "graph", file=sys.stderr)

def compiled_function(m):
    model = Model(m)
    @torch.compile(backend="eager", fullgraph=True)
    def predict(*, x):
        return model(x)
    for _ in range(9):
        predict(x=None)

def marked(m):
    import pretune.torch
    model = Model(m)
    for _ in range(9):
        train(model, 2)
        pretune.torch.step()

def load(m):
    class Images(list):
        transform = Model(m)
        def __getitem__(self, index):
            return self.transform().detach()
    assert len(list(torch.utils.data.DataLoader(Images(range(9)), num_workers=1))) == 9

import torch._dynamo
forked(one_after_another, 6)
forked(load, 8)
forked(multiply, 9)
loops = (train, Model(2), 9, 3), (train, Model(3), 9, 1, 2), (infer, 4), (validate_first, 5), (compiled, 7)
for loop, *given in (*loops, (compiled_function, 10), (marked, 11)):
    multiprocessing.get_context("fork").Process(target=loop, args=given).start()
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
def test_a_fused_alternative_is_recorded_by_name_and_is_in_no_sum(lab, cli, tmp_path):
    program = "import torch; torch.nn.Linear(8, 16)(torch.ones(4, 8)).sum().backward()"
    lab.run("run", "--device", "cpu", "--record", path := tmp_path / "seen.jsonl", "--", sys.executable, "-c", program)
    lines = map(json.loads, path.read_text().splitlines())
    names = {line.get("epilogue"): line.get("name") for line in lines}
    assert names == {"bias": None, None: None, "bgrada": "fused alternative"}
    lab.run("tune", path, "--device", "cpu", "--effort", "quick")
    [totals] = json.loads(cli("report", path, "--json").out)["totals"]
    assert (totals["problems"], totals["calls"]) == (3, 2)


def test_steps_are_found_in_loops_of_many_kinds(monkeypatch, capfd):
    monkeypatch.setattr("pretune.programs.program.GRACE_S", 600)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")  # as many children call a module
    program = UserProgram([sys.executable, "-c", PRELUDE + LOOPS], {"device": "cpu"})
    with started(program, Orders(record=True, most_steps=5)) as running:
        assert running.wait()
        logs = read_call_logs(running.folder)
    output = capfd.readouterr().err
    assert "Traceback" not in output and "Warning" not in output, output
    found = {
        problem.m: (count, log.steps, log.steps and log.marker)
        for log in logs
        for problem, count in log.calls.items()
        if problem.op == "gemm"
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
        10: (5, 5, "the compiled function predict"),
        11: (10, 5, "pretune.torch.step()"),
    }
    assert output.count("compiled 1 graph") == 5


def test_an_endless_program_is_killed_with_its_loader_and_an_earlier_recording_is_kept(lab):
    (lab.folder / "seen.jsonl").write_text("earlier\n")
    endless = """
class Workers(list):
    def __getitem__(self, index):
        return os.getpid()

model = nn.Linear(4, 4)
try:
    for worker in torch.utils.data.DataLoader(Workers(range(10**5)), num_workers=1):
        model(torch.ones(7, 4)).sum().backward()
        print(f"step of {worker.item()}", end=";")
finally:
    print("saved a checkpoint")
"""
    output, lines = record(lab, endless, "--steps", 3)
    assert [(line["count"], line["steps"], line["processes"]) for line in lines.values()] == [(3, 3, 1)] * 2
    workers = re.findall(r"step of (\d+);", output)
    assert len(workers) == 3 and not is_alive(int(workers[0])) and "saved a checkpoint" not in output
    assert "0 calls served, 0 passed through, 6 missed" in output and "seen.jsonl was replaced" in output
    assert (lab.folder / ".seen.jsonl.previous").read_text() == "earlier\n"


@pytest.mark.parametrize("command", [("compare",), ("run", "--steps", 3, "--record", "seen.jsonl")])
def test_no_gpu_is_said_before_a_step_is_taken(lab, command, monkeypatch):
    monkeypatch.chdir(lab.folder)
    code = "import torch; torch.nn.Identity()(0); print('went', 'on')"
    refused = lab.run(*command, "--", sys.executable, "-c", code, CUDA_VISIBLE_DEVICES="")
    assert refused.returncode == 1 and "--device cpu" in refused.output and "went on" not in refused.output


@pytest.mark.parametrize("blocked", [False, True])
def test_a_recording_survives_the_removal_of_its_folder(lab, monkeypatch, blocked):
    folder = lab.folder / "out" / "run"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    code = f"{PRELUDE}multiply(2); import shutil; shutil.rmtree({str(folder.parent)!r})"
    code += f"; open({str(folder.parent)!r}, 'w').close()" * blocked
    command = lab.run(
        "run", "--device", "cpu", "--record", "seen.jsonl", "--", sys.executable, "-c", code, TMPDIR=str(lab.folder)
    )
    path = Path(re.search(r"The recording is in (.*)", command.output)[1]) if blocked else folder / "seen.jsonl"
    assert (command.returncode, json.loads(path.read_text())["count"]) == (blocked, 20)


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
