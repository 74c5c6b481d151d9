"""One process's problems and counts, in files that are up to date after every call, however the process ends.

NAME.problems has a line for each problem. NAME.counts is mapped into memory: the steps, what marks them, and then a
64-bit count for each line.
"""

import mmap
import os
import threading
from array import array
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pretune.schema.problem import Problem, as_problem, problem_fields

MOST_PROBLEMS = 100_000
INCOMPLETE = "incomplete"  # an empty file, which even a full disk has room for
_MARKER_BYTES = 120
_HEADER_SLOTS = 1 + _MARKER_BYTES // 8


class CallLog:
    """Its files are made at the first call. A forked child needs a log of its own."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{os.getpid()}-{os.urandom(4).hex()}.counts"  # exec keeps the id
        self._counts = memoryview(bytearray(8 * _HEADER_SLOTS)).cast("Q")
        self._slots: dict[Problem, int] = {}
        self._marker = ""
        self._adding = threading.Lock()
        self._failed = False

    def count(self, problem: Problem, name: str = "") -> None:
        """Raises OSError once, when there is no room for another problem. Those that it has are still counted."""
        if slot := self._slots.get(problem) or self._add(problem, name):
            self._counts[slot] += 1

    def set_steps(self, steps: int, marker: str) -> None:
        self._counts[0] = steps
        if marker != self._marker:
            self._marker = marker
            self._counts[1:_HEADER_SLOTS] = array("Q", marker.encode()[:_MARKER_BYTES].ljust(_MARKER_BYTES))

    def _add(self, problem: Problem, name: str) -> int | None:
        with self._adding:
            if problem not in self._slots and not self._failed:
                try:
                    self._slots[problem] = self._append(problem, name)
                except OSError:
                    self._failed = True
                    with suppress(OSError):
                        self._path.with_name(INCOMPLETE).touch()
                    raise
            return self._slots.get(problem)

    def _append(self, problem: Problem, name: str) -> int:
        if len(self._slots) >= MOST_PROBLEMS:
            raise OSError(f"a process records at most {MOST_PROBLEMS:,} problems")
        slot = _HEADER_SLOTS + len(self._slots)
        with self._path.open("a+b") as file:
            if not self._slots:
                file.write(self._counts)
                file.truncate(8 * (_HEADER_SLOTS + MOST_PROBLEMS))
                self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
        with self._path.open("r+b") as file:
            # On a full disk this fails with an error, where the first write through the map would be a SIGBUS.
            os.pwrite(file.fileno(), bytes(8), 8 * slot)
        with self._path.with_suffix(".problems").open("ab") as file:
            file.write(msgspec.json.encode([problem_fields(problem), name]) + b"\n")
        return slot


@dataclass(frozen=True)
class LoggedCalls:
    calls: Counter[Problem]
    steps: int = 0  # unknown
    marker: str = ""
    names: dict[Problem, str] = field(default_factory=dict)


def read_call_logs(folder: Path) -> list[LoggedCalls]:
    """One for each process that made a call."""
    logs = []
    for path in sorted(folder.glob("*.problems")):
        lines = path.read_bytes().split(b"\n")[:-1]  # the last may be cut off
        with path.with_suffix(".counts").open("rb") as file:
            counts = array("Q", file.read(8 * (_HEADER_SLOTS + len(lines))))
        names = {as_problem(fields): name for fields, name in map(msgspec.json.decode, lines)}
        calls = +Counter(dict(zip(names, counts[_HEADER_SLOTS:], strict=True)))
        marker = counts[1:_HEADER_SLOTS].tobytes().decode(errors="ignore").strip()
        logs.append(LoggedCalls(calls, counts[0], marker, names))
    return [log for log in logs if log.calls]
