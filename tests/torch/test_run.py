"""`pretune run`, on programs that know nothing of pretune."""

import json
import re
import signal
import sys
from pathlib import Path

import pytest

from pretune.cache.plans import PlanStore
from pretune.workloads import read_workloads
from tests.support.pytorch import DEVICES, winners
from tests.support.redis_server import eventually, free_port
from tests.support.tuning import keep

ROOT = Path(__file__).parents[2]

# The bias makes a plan better than PyTorch's two passes, and the stem is where rewrites win on a GPU.
TRAIN = """
import sys, torch
from torch.utils.data import DataLoader

if __name__ == "__main__":
    device = sys.argv[1]
    torch.manual_seed(0)
    stem = torch.nn.Conv2d(3, 16, 7, 2, 3).to(device)
    for batch in DataLoader(torch.randn(12, 3, 32, 32), batch_size=4, num_workers=1):
        loss = stem(batch.to(device)).square().mean()
        loss.backward()
    print(f"loss {loss.item():.2f}")
"""


@pytest.fixture
def train(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    return tmp_path / "train.py"


def counts(command):
    assert command.returncode == 0 and "leaked" not in command.output, command.output
    lines = re.findall(r"pretune: (\d+) calls served, (\d+) passed through, (\d+) missed", command.output)
    return [tuple(map(int, line)) for line in lines]


def loss(command):
    return re.search(r"loss \S+", command.output)[0]


@pytest.mark.parametrize("device", DEVICES)
def test_the_loop_from_an_empty_cache(lab, train, redis_url, redis_client, device, monkeypatch):
    monkeypatch.setenv("PRETUNE_URL", redis_url)
    program = ("run", "--device", device, "--", sys.executable, train, device)
    lab.start("worker", "--device", 0 if device == "cuda" else "cpu")
    seen = train.with_name("seen.jsonl")
    first = lab.run("run", "--record", seen, *program[1:])
    assert counts(first) == [(0, 0, 6)]
    lab.start("submit", "--misses", "--follow")
    store = PlanStore(redis_client)
    eventually(lambda: sum(known.records for known in store.targets()) == 2, 120)
    # Whether a real plan wins is up to the moment's noise, so these are made to.
    problems = [item.problem for item in read_workloads([str(seen)]).items]
    store.publish_many(winners(device, problems, pytorch_us=200.0), replace=True)
    second = lab.run(*program)
    assert (counts(second), loss(second)) == ([(6, 0, 0)], loss(first))


def test_record_then_run_with_no_redis_and_then_from_a_snapshot(lab, train, tmp_path):
    workload, snapshot = tmp_path / "seen.jsonl", tmp_path / "plans.snapshot"
    program = ("--device", "cpu", "--", sys.executable, train, "cpu")
    assert counts(lab.run("run", "--record", workload, *program)) == [(0, 0, 6)]
    seen = [json.loads(line) for line in workload.read_text().splitlines()]
    assert [(each.get("direction"), each["count"]) for each in seen] == [(None, 3), ("backward_filter", 3)]

    keep(*winners("cpu", [item.problem for item in read_workloads([str(workload)]).items], pytorch_us=200.0))
    assert lab.run("export", "-o", snapshot).returncode == 0
    pinned = lab.run("run", "--prefetch", workload, *program, PRETUNE_SNAPSHOT=str(snapshot))
    assert counts(pinned) == [(6, 0, 0)]
    assert re.search(r"saved; snapshot [0-9a-f]{12}", pinned.output)


def test_each_of_torchruns_ranks_is_served_and_recorded(lab, train, tmp_path):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1")
    command = lab.run(
        "run",
        "--device",
        "cpu",
        "--record",
        tmp_path / "seen",
        "--",
        *torchrun,
        "--master-port",
        free_port(),
        train,
        "cpu",
    )
    assert counts(command) == [(0, 0, 6)] * 2
    assert [(item.count, item.per_step) for item in read_workloads([str(tmp_path / "seen")]).items] == [(6, 1)] * 2
    assert "6 steps of the module Conv2d, summed over 2 processes" in command.output


def test_a_program_may_import_pretune_first_and_keeps_its_own_sitecustomize(lab, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('mine ran')")
    code = "import pretune.torch, torch; torch.ones(4, 4) @ torch.ones(4, 4)"
    command = lab.run("run", "--device", "cpu", sys.executable, "-c", code, PYTHONPATH=f"{tmp_path / 'site'}:{ROOT}")
    assert counts(command) == [(0, 0, 1)]
    assert command.output.count("mine ran") == 2  # in `pretune run` itself, and in the program


def test_the_status_and_signals_pass_through(lab):
    assert lab.run("run", "--", sys.executable, "-c", "raise SystemExit(7)").returncode == 7
    sleeper = lab.start("run", "--", sys.executable, "-c", "import time; print('asleep', flush=True); time.sleep(60)")
    eventually(lambda: "asleep" in sleeper.output)
    sleeper.terminate()
    assert sleeper.wait(30) == 128 + signal.SIGTERM


def test_mistakes_are_caught_before_the_program_runs(lab, tmp_path):
    missing = lab.run("run", "--", "no-such-program")
    assert (missing.returncode, "cannot run 'no-such-program'" in missing.output) == (2, True)
    unwritable = lab.run("run", "--record", tmp_path / "no" / "folder", "--", "true")
    assert (unwritable.returncode, "cannot write" in unwritable.output) == (2, True)
    unrecorded = lab.run("run", "--steps", 3, "--", "true")
    assert (unrecorded.returncode, "--steps needs --record" in unrecorded.output) == (2, True)


def test_a_command_in_which_no_process_is_hooked_is_told_of_and_fails_if_strict(lab):
    for options, status in (([], 0), (["--strict"], 1)):
        command = lab.run("run", *options, "--", sys.executable, "-c", "pass")
        assert (command.returncode, "no process was hooked" in command.output) == (status, True)


GENERATES = """
import torch

class Generating:
    def generate(self, tokens):
        for length in range(1, tokens + 1):
            self(torch.ones(length, 8))

class Model(torch.nn.Linear, Generating):
    pass

class Twice(Generating):
    def generate(self, tokens):
        super().generate(2 * tokens)

class Longer(Model, Twice):
    pass

model = Longer(8, 8)
while True:
    model.generate(10)
"""


def test_a_whole_call_of_generate_is_one_step(lab, tmp_path):
    seen = tmp_path / "seen"
    command = lab.run("run", "--device", "cpu", "--record", seen, "--steps", 3, sys.executable, "-c", GENERATES)
    assert "3 steps of Longer.generate" in command.output
    assert [(item.count, item.per_step) for item in read_workloads([str(seen)]).items] == [(3, 1)] * 20


def test_a_strict_run_with_no_plans_does_not_go_on(lab):
    command = lab.run("run", "--strict", "--device", "cpu", sys.executable, "-c", "import time, torch; time.sleep(600)")
    assert command.returncode == 1 and "there are no plans in" in command.output
