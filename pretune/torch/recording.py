"""Write the problems that a process poses, with their calls, where `pretune run --record` collects them."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from pretune.schema.bounded import tally
from pretune.schema.problem import Problem, workload_line

MOST_RECORDED = 100_000


class Recorder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._calls: Counter[Problem] = Counter()

    def counter(self, problems: Sequence[Problem]) -> Callable[[], None]:
        """A function to run at each call that poses these problems."""

        def count() -> None:
            for problem in problems:
                tally(self._calls, problem, 1, MOST_RECORDED)

        return count

    def flush(self) -> None:
        if self._calls:
            draft = self._folder / f"{os.getpid()}.draft"
            draft.write_bytes(b"".join(workload_line(*item) for item in list(self._calls.items())))
            draft.replace(draft.with_suffix(".jsonl"))
