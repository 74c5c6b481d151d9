"""`pretune status`: each target's workers, jobs, plans and misses."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any

import msgspec
import typer
from redis import RedisError
from rich.console import Group, RenderableType
from rich.live import Live

from pretune import settings
from pretune.cache.library import open_library
from pretune.cli import options
from pretune.cli.common import figures_table, named_targets, note, out, print_json
from pretune.jobs.fleet import Fleet, open_fleet
from pretune.jobs.inbox import InboxState
from pretune.jobs.store import Counts
from pretune.monitoring.overview import FailedJob, Setback, TargetState, failed_jobs, overview, setback
from pretune.schema.errors import BadInput
from pretune.schema.text import printable

WATCH_EVERY_S = 2
Row = dict[str, Any]


class Reading(msgspec.Struct, frozen=True):
    targets: list[Row]
    inbox: InboxState = InboxState()


_COLUMNS = ("workers", "queued", "running", "tuned", "failed", "misses")


def status(
    target: options.Targets = None,
    pool: options.Pools = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every 2 s until Ctrl-C.")] = False,
    failures: Annotated[
        int, typer.Option(min=0, max=10_000, metavar="N", help="How many failed jobs and refused messages to list.")
    ] = 5,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Show each target's workers, queued, running, tuned and failed jobs, and misses."""
    config = settings.load(url)
    wanted = set(named_targets(config, target, pool))

    def show(read: Callable[[], Reading]) -> None:
        first = read()
        if unknown := wanted - {row["target"] for row in first.targets}:
            raise BadInput(f"no target {min(unknown)} is known; `pretune status` lists those that are")

        def chosen(reading: Reading) -> Reading:
            return Reading([row for row in reading.targets if not wanted or row["target"] in wanted], reading.inbox)

        if watch:
            _watch(map(chosen, _readings(read)), as_json)
        else:
            _print(chosen(first), as_json)

    if config.url is None:
        note(f"No PRETUNE_URL is set, so these are the plans in {config.snapshot or config.home}")
        show(lambda: Reading(_local_rows(config)))
    else:
        with open_fleet(config) as fleet:
            show(lambda: Reading(fleet_rows(fleet, failures), fleet.inbox.state(failures)))


def fleet_rows(fleet: Fleet, failures: int) -> list[Row]:
    return [
        _row(state, failed_jobs(fleet, state.known.id, failures), setback(fleet, state.known.id))
        for state in overview(fleet)
    ]


def _local_rows(config: settings.Settings) -> list[Row]:
    idle = Counts(0, 0, 0, 0, {}, {}, 0.0)
    with open_library(config) as library:
        return [_row(TargetState(known, idle, 0, {}, [], None, False), []) for known in library.targets()]


def _row(state: TargetState, failures: list[FailedJob], put_back: Setback | None = None) -> Row:
    jobs = state.jobs
    return {
        "target": state.known.id,
        "pools": state.pools,
        "workers": jobs.workers,
        "unready": jobs.unready,
        "queued": jobs.queued,
        "running": jobs.running,
        "tuned": state.known.records,
        "without_baseline": state.known.without_baseline,
        "failed": sum(jobs.failed.values()),
        "failed_by_reason": jobs.failed,
        "failures": msgspec.to_builtins(failures),
        "setback": msgspec.to_builtins(put_back),
        "misses": state.misses,
        "runtime": state.runtime,
        "budget_spent_s": jobs.spent_today_s,
        "last_seen": state.known.last_seen,
        "stale": state.stale,
        "mismatch": state.mismatch,
    }


def _print(reading: Reading, as_json: bool) -> None:
    if as_json:
        print_json(reading)
    else:
        out.print(_render(reading))


def _render(reading: Reading) -> RenderableType:
    rows, inbox = reading.targets, map(printable, _inbox_remarks(reading.inbox))
    if not rows:
        return Group("No target is known yet: start `pretune worker`, or run `pretune tune`.", *inbox)
    table = figures_table(["target"], _COLUMNS)
    for row in rows:
        table.add_row(row["target"], *(str(row[column]) for column in _COLUMNS))
    return Group(table, *(printable(line) for row in rows for line in _remarks(row)), *inbox)


def _inbox_remarks(inbox: InboxState) -> Iterator[str]:
    if inbox.waiting:
        yield f"inbox: {inbox.waiting} messages wait for a worker to take them in"
    for pool, count in inbox.parked.items():
        yield f"inbox: {count} messages wait for the pool {pool}, which has no target yet"
    if inbox.reasons:
        yield f"inbox: {inbox.refused} messages were refused. The latest:"
    yield from (f"  {reason}" for reason in inbox.reasons)


def _remarks(row: Row) -> Iterator[str]:
    target_id = row["target"]
    if row["mismatch"]:
        yield row["mismatch"]
    elif row["stale"]:
        yield f"{target_id}: no worker in the last 7 days, so it gets only jobs that name it with --target"
    elif row["queued"] + row["running"] and not row["workers"]:
        yield f"{target_id}: jobs are waiting, and no worker is running"
    if row["without_baseline"]:
        yield (
            f"{target_id}: {row['without_baseline']} records have no baseline, so their gains are uncertain. Add it"
            " with `pretune tune --complete`, or on a fleet with `pretune submit --complete`"
        )
    if row["unready"]:
        yield f"{target_id}: {row['unready']} of its workers are not ready; see their logs"
    if job := row["setback"]:
        yield f"{target_id}: {job['problem']} was put back by " + job["detail"].partition("\n")[0]
    if row["runtime"]:
        yield f"{target_id}: runtimes counted " + ", ".join(f"{n} {event}" for event, n in row["runtime"].items())
    if row["failed"]:
        yield f"{target_id}: failed: " + ", ".join(f"{n} {reason}" for reason, n in row["failed_by_reason"].items())
    for failure in row["failures"]:
        yield f"  {failure['problem']}: {failure['reason']}: " + failure["detail"].partition("\n")[0]


def _readings(read: Callable[[], Reading]) -> Iterator[Reading]:
    while True:
        try:
            yield read()
        except RedisError as error:
            note(f"Redis is unreachable; trying again: {error}")
        time.sleep(WATCH_EVERY_S)


def _watch(readings: Iterator[Reading], as_json: bool) -> None:
    with suppress(KeyboardInterrupt):
        if as_json or not out.is_interactive:
            for reading in readings:
                _print(reading, as_json)
                out.file.flush()
        else:
            with Live(console=out, auto_refresh=False) as live:
                for reading in readings:
                    live.update(_render(reading), refresh=True)
