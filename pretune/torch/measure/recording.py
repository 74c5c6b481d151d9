"""Count the problems that a process poses, and its steps, where `pretune run --record` collects them."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pretune.programs.call_log import CallLog
from pretune.schema.problem import Problem
from pretune.torch.measure.steps import MarkerCall
from pretune.torch.sites.router import warn


class Recorder:
    def __init__(self, folder: Path, most_steps: int | None = None) -> None:
        self._folder, self._most_steps = folder, most_steps
        self._logs: dict[int, CallLog] = {}  # by process, since a forked child shares its parent's map
        self._has_enough = False

    def counter(self, problems: Sequence[Problem], name: str = "") -> Callable[[], None]:
        """A function to run at each call that poses these problems."""

        def count() -> None:
            for problem in () if self._has_enough else problems:
                try:
                    self._log().count(problem, name)
                except OSError as error:
                    warn(f"cannot record in {self._folder}: {error.strerror or error}", "New problems are left out")

        return count

    def count_step(self, step: MarkerCall, *, last: bool = False) -> bool:
        """Returns whether the process has taken the steps that were wanted."""
        self._has_enough = last or bool(self._most_steps and step.marker.finished >= self._most_steps and step.is_sure)
        steps = step.leader.finished if self._has_enough else step.leader.calls
        # The calls in a graph are seen once, however often it is replayed.
        self._log().set_steps(0 if step.replays_graphs or step.in_phases else steps, step.leader.name)
        return self._has_enough

    def _log(self) -> CallLog:
        process = os.getpid()
        return self._logs.get(process) or self._logs.setdefault(process, CallLog(self._folder))
