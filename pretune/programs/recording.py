"""Merge the calls of a run's processes into one workload file."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pretune.cache.atomic import replacing
from pretune.programs.call_log import INCOMPLETE, LoggedCalls, read_call_logs
from pretune.schema.problem import Problem, problem_fields


@dataclass(frozen=True)
class RecordedRun:
    calls: Counter[Problem]
    stepping: list[LoggedCalls]  # the processes whose steps are known
    outside_steps: set[Problem]  # posed by any other process
    incomplete: bool
    processes: int
    names: dict[Problem, str]

    @property
    def steps(self) -> int:
        return sum(log.steps for log in self.stepping)


def collect(folder: Path) -> RecordedRun:
    logs = read_call_logs(folder)
    calls: Counter[Problem] = Counter()
    for log in logs:
        calls.update(log.calls)
    outside_steps = {problem for log in logs if not log.steps for problem in log.calls}
    names = {problem: name for log in logs for problem, name in log.names.items() if name}
    stepping = [log for log in logs if log.steps]
    return RecordedRun(calls, stepping, outside_steps, (folder / INCOMPLETE).exists(), len(logs), names)


def write_recording(run: RecordedRun, path: Path) -> Path | None:
    """Returns where the file that was there is kept. That is hidden, so that no `*` reads it as a workload."""
    path.parent.mkdir(parents=True, exist_ok=True)  # a program may clear its output folder
    kept = path.with_name(f".{path.name[:200]}.previous") if path.is_file() and path.stat().st_size else None
    if kept:
        with path.open("rb") as earlier, replacing(kept) as file:
            shutil.copyfileobj(earlier, file)
    span = {"steps": run.steps, "processes": len(run.stepping)}
    stepless = {"processes": run.processes}
    with replacing(path) as file:
        for problem, count in run.calls.items():
            line = problem_fields(problem) | {"count": count} | (stepless if problem in run.outside_steps else span)
            line |= {"name": run.names[problem]} if problem in run.names else {}
            file.write(msgspec.json.encode(line) + b"\n")
    return kept
