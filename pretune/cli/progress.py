"""A progress bar on a terminal, and a line now and then anywhere else."""

import time
from collections.abc import Callable, Sequence

from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

from pretune.cli.common import err, note
from pretune.producer.follow import OUTAGE_S, Progress, follow

LINE_EVERY_S = 10


def follow_visibly(
    progresses: Sequence[Progress], on_poll: Callable[[int], None] = lambda done: None, outage_s: float = OUTAGE_S
) -> None:
    """`on_poll` is given the number of jobs that have ended."""
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bars = Bars(*columns, TimeRemainingColumn(), console=err, transient=True, auto_refresh=False)
    tasks = {bars.add_task(each.submission.target_id, total=each.total): each for each in progresses if each.total}
    total, line_at = sum(each.total for each in progresses), time.monotonic() + LINE_EVERY_S

    def show() -> None:
        nonlocal line_at
        done = total - sum(len(each.pending) for each in progresses)
        if err.is_interactive:
            for task, each in tasks.items():
                bars.update(task, completed=each.total - len(each.pending), refresh=True)
        elif time.monotonic() >= line_at:
            note(f"{done} of {total} jobs done")
            line_at = time.monotonic() + LINE_EVERY_S
        on_poll(done)

    if not err.is_interactive:
        return follow(progresses, show, outage_s)
    with bars:
        follow(progresses, show, outage_s)
