"""A progress bar on a terminal, and a line now and then anywhere else."""

import time
from collections.abc import Callable
from contextlib import nullcontext

from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

from pretune.cli.common import err, note
from pretune.producer.batch import Batch

LINE_EVERY_S = 10


def wait_visibly(
    batch: Batch, on_poll: Callable[[int], None] = lambda done: None, timeout_s: float | None = None
) -> None:
    """`on_poll` is given the number of jobs that have ended."""
    progresses = batch.progresses
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bars = Bars(*columns, TimeRemainingColumn(), console=err, transient=True, auto_refresh=False)
    tasks = {bars.add_task(each.submission.target_id, total=each.total): each for each in progresses if each.total}
    line_at = time.monotonic() + LINE_EVERY_S

    def show() -> None:
        nonlocal line_at
        total = sum(each.total for each in progresses)  # a budget can change it
        done = total - sum(len(each.pending) for each in progresses)
        if err.is_interactive:
            for task, each in tasks.items():
                bars.update(task, total=each.total, completed=each.total - len(each.pending), refresh=True)
        elif time.monotonic() >= line_at:
            note(f"{done} of {total} jobs done")
            line_at = time.monotonic() + LINE_EVERY_S
        on_poll(done)

    with bars if err.is_interactive else nullcontext():
        batch.wait(timeout_s, show)
