"""A progress bar on a terminal, and a line now and then anywhere else."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

from pretune.cli.common import err, note
from pretune.producer.follow import Progress
from pretune.worker.job_list import JobList

LINE_EVERY_S = 10


@contextmanager
def showing_progress(progresses: Sequence[Progress | JobList]) -> Iterator[Callable[[], None]]:
    """Yields a function to call often."""
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bars = Bars(*columns, TimeRemainingColumn(), console=err, transient=True, auto_refresh=False)
    tasks = {bars.add_task(each.submission.target_id, total=each.total): each for each in progresses if each.total}
    line_at = time.monotonic() + LINE_EVERY_S

    def show() -> None:
        nonlocal line_at
        if err.is_interactive:
            for task, each in tasks.items():  # a budget can change the total
                bars.update(task, total=each.total, completed=each.total - len(each.pending), refresh=True)
        elif time.monotonic() >= line_at:
            total = sum(each.total for each in progresses)
            note(f"{total - sum(len(each.pending) for each in progresses)} of {total} jobs done")
            line_at = time.monotonic() + LINE_EVERY_S

    with bars if err.is_interactive else nullcontext():
        yield show
