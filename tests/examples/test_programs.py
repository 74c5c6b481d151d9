"""The programs in examples/, used as their docstrings say. They take the GPU if there is one."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import need_module

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
CASES = [pytest.param(False, id="cpu"), pytest.param(True, marks=pytest.mark.gpu, id="gpu")]


@pytest.fixture(params=CASES)
def device(request, monkeypatch):
    """The options that the commands need."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    if request.param:
        return ()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return "--device", "cpu"


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def pretune(*arguments):
    return python("-m", "pretune", *arguments)


def number(pattern, output):
    return float(re.search(pattern.replace("N", r"([\d.]+)"), output)[1])


@pytest.mark.slow
def test_arrays_hits_the_cache_once_its_workload_is_tuned(device):
    before = python(EXAMPLES / "arrays.py")
    pretune("tune", EXAMPLES / "shapes.jsonl", "--effort", "quick", *device)
    after = python(EXAMPLES / "arrays.py")
    assert "0 plans from the cache, 2 from the heuristic" in before
    assert "2 plans from the cache, 0 from the heuristic" in after
    assert number("logit N", after) == pytest.approx(number("logit N", before), rel=0.01)


@pytest.mark.slow
def test_train_is_recorded_tuned_served_and_reported(device, tmp_path, monkeypatch):
    need_module("torch")
    monkeypatch.delenv("PRETUNE_BASELINE")
    seen, report = tmp_path / "seen.jsonl", tmp_path / "report.html"
    program = ("--", sys.executable, EXAMPLES / "train.py", "--steps", "3")
    before = pretune("run", *device, "--record", seen, *program)
    pretune(*shlex.split(re.search(r"`pretune (tune .*)`", before)[1]), "--effort", "quick")
    after = pretune("run", *device, *program)
    assert number("N missed", before) > 0 == number("N missed", after)
    assert number("loss N", after) == pytest.approx(number("loss N", before), rel=0.01)
    assert f"{len(seen.read_text().splitlines())} problems tuned" in pretune("report", seen, "-o", report)
