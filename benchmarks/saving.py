"""Benchmarks save their figures here, as JSON: one file for each benchmark, which lists its runs.

BENCHMARK_RESULTS names another folder than benchmarks/results/, and BENCHMARK_COMMIT names the commit where the tree
has no .git. A file in another folder starts from the one in benchmarks/results/, so it can be copied over that one.
Afterwards, `python -m benchmarks.tables` brings the manual up to date.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

RESULTS = Path(__file__).with_name("results")


def save(benchmark, case, figures, gpu=None):
    """Print a run and add it, in place of the case's runs on other commits or GPUs.

    `gpu` is a target id, or None for no GPU. Single problems' figures, under `each`, are saved but not printed.
    """
    print(json.dumps({"case": case} | {name: figures[name] for name in figures if name != "each"}), flush=True)
    path = Path(os.environ.get("BENCHMARK_RESULTS") or RESULTS, f"{benchmark}.json")
    command = shlex.join(["python", *sys.orig_argv[1:]])
    run = {"case": case, "gpu": gpu, "cores": os.cpu_count(), "commit": _commit(), "command": command}
    runs = [
        each
        for each in load(benchmark, path.parent if path.exists() else RESULTS)
        if each["case"] != case or (each["commit"], each["gpu"]) == (run["commit"], gpu)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(as_text([*runs, run | {"figures": figures}]) + "\n")


def load(benchmark, folder=RESULTS):
    path = folder / f"{benchmark}.json"
    return json.loads(path.read_text()) if path.exists() else []


def as_text(value, indent=""):
    """JSON with short lists and objects on one line, so that a diff is easy to read."""
    line, inner = json.dumps(value), indent + "  "
    if len(line) <= 160 or not isinstance(value, list | dict):
        return line
    if isinstance(value, list):
        parts = [as_text(each, inner) for each in value]
    else:
        parts = [f"{json.dumps(key)}: {as_text(each, inner)}" for key, each in value.items()]
    return f"{line[0]}\n{inner}" + f",\n{inner}".join(parts) + f"\n{indent}{line[-1]}"


def _commit():
    if commit := os.environ.get("BENCHMARK_COMMIT"):
        return commit
    if (RESULTS.parents[1] / ".git").exists():
        return subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=RESULTS.parent, text=True).strip()
    print("The tree has no .git and BENCHMARK_COMMIT is not set, so the commit is saved as unknown", file=sys.stderr)
    return "unknown"
