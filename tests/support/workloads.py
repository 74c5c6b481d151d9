"""Reading a workload from text, and running a command to its end."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pretune
from pretune.workloads import ReadOptions, read_workloads


def read(content, **options):
    """The workload in a file called "file", whose name tells nothing of its format."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_workloads([str(path)], ReadOptions(**options))


def counts(workload):
    return {item.problem: item.count for item in workload.items}


def noted(workload):
    return "\n".join(workload.notes)


def run(*arguments, status=0, stdin="", cwd=None, **environment):
    environment = os.environ | {"PYTHONPATH": str(Path(pretune.__file__).parents[1])} | environment
    command = [sys.executable, "-m", "pretune", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", cwd=cwd, env=environment)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done
