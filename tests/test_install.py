"""pretune as users install it: from a wheel and from a git URL, run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.manual import ROOT
from tests.support.programs import need_module, need_program

OFFLINE = "--no-deps", "--no-index", "--no-build-isolation"


def run(*command, cwd, status=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture
def repository(tmp_path):
    """A repository of the files that git does not ignore."""
    git, copy = need_program("git"), tmp_path / "repository"
    shutil.copytree(ROOT / "pretune", copy / "pretune")
    for path in ROOT.iterdir():
        if path.name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore"):
            shutil.copy(path, copy)
    identity = "-c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false"
    for command in ("init", "add .", f"{identity} commit -m pretune"):
        run(git, *command.split(), cwd=copy)
    return copy


@pytest.mark.parametrize("way", ["wheel", "git URL"])
def test_an_installed_copy_tunes_and_serves(way, repository, tmp_path):
    pip = sys.executable, "-m", "pip"
    source = f"git+{repository.as_uri()}"
    if way == "wheel":
        run(*pip, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository, cwd=tmp_path)
        [source] = tmp_path.glob("*.whl")
    # The dependencies are this environment's. Its .pth files are not read, so an editable pretune stays out of sight.
    venv.create(tmp_path / "env", symlinks=True)
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    run(*pip, "--python", tmp_path / "env/bin/python", "install", "--ignore-installed", *OFFLINE, source, cwd=tmp_path)
    shutil.rmtree(repository)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}

    shipped = files(packages / "pretune")
    assert shipped == files(ROOT / "pretune")
    assert {path.suffix for path in shipped} >= {".cu", ".lua", ".sql", ".js", ".css", ".html", ".typed"}
    (tmp_path / "one.jsonl").write_text('{"op": "gemm", "dtype": "f32", "m": 8, "n": 8, "k": 8}')
    pretune, tune = tmp_path / "env/bin/pretune", ("tune", "one.jsonl", "--device", "cpu", "--effort", "quick")
    run(pretune, *tune, cwd=tmp_path, PATH=str(tmp_path))
    assert json.loads(run(pretune, "lookup", "one.jsonl", "--json", cwd=tmp_path).stdout)["hit"]
    run(pretune, "report", "one.jsonl", cwd=tmp_path)
    assert "m=8 n=8 k=8" in (tmp_path / "report.html").read_text()
    assert (packages / "pretune.pth").exists()


def test_an_editable_copy_hooks_a_program_whose_launcher_replaces_pythonpath(repository, tmp_path):
    need_module("torch")
    venv.create(tmp_path / "env", symlinks=True)
    [packages], python = tmp_path.glob("env/lib/*/site-packages"), tmp_path / "env/bin/python"
    (packages / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    run(python, "-m", "pip", "install", *OFFLINE, "--editable", repository, cwd=tmp_path)
    launcher = f"export PYTHONPATH=.; {python} -c 'import torch; torch.ones(4, 4) @ torch.ones(4, 4)'"
    hooked = run(python, "-m", "pretune", "run", "--device", "cpu", "--", "sh", "-c", launcher, cwd=tmp_path)
    assert hooked.stderr.count("1 missed") == 1
