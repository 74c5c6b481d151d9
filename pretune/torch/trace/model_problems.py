"""What `problems()` returns."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import msgspec

from pretune.schema.errors import BadInput, PretuneError
from pretune.schema.problem import Problem
from pretune.torch import control
from pretune.workloads import Item


class ModelProblems(dict[Problem, int]):
    """From problem to its calls in one step. `left_out` counts the calls that pose none, by reason."""

    def __init__(self) -> None:
        super().__init__()
        self.left_out: Counter[str] = Counter()

    def add(self, problem: Problem, calls: int = 1) -> None:
        self[problem] = self.get(problem, 0) + calls

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a workload that every command reads."""
        Path(path).write_bytes(self._lines())

    def tune(self, **options: object) -> None:
        """Run `pretune tune` on the problems. Options are the command's, such as `effort="quick"`.

        After `enable`, its device and URL are the defaults, and the new plans are taken up at once.
        """
        device, url = control.device_and_url if control.current else ("cuda", None)
        options = ({"device": "cpu"} if device == "cpu" else {}) | options
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in options.items()
            if value is not None and value is not False
        ]
        command = [sys.executable, "-m", "pretune", "tune", "-", *flags]
        env = os.environ | ({"PRETUNE_URL": url} if url else {})
        status = subprocess.run(command, input=self._lines(), env=env, check=False).returncode
        control.refresh()
        if status:
            raise (BadInput if status == 2 else PretuneError)(
                f"`pretune tune` ended with status {status}; it says why above"
            )

    def _lines(self) -> bytes:
        items = (Item(problem, "", calls, calls) for problem, calls in self.items())
        return b"".join(msgspec.json.encode(item.line()) + b"\n" for item in items)
