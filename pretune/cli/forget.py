"""`pretune forget`: remove records, or whole targets."""

import re
import reprlib
import sys
import time
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import typer

from pretune.cache.library import Miss, PlanReader, describe_store, open_library, open_store
from pretune.cache.reading import ABSENT
from pretune.cli import options
from pretune.cli.common import choose_target, named_target, note, print_json, require_known
from pretune.cli.upkeep import named_keys, writable
from pretune.cli.workload_options import takes_optional_workload
from pretune.schema.errors import BadInput, PretuneError
from pretune.schema.record import Record
from pretune.schema.text import printable
from pretune.settings import Settings
from pretune.workloads import Workload

_UNIT_S = {"h": 3600, "d": 86400, "w": 7 * 86400}


class Removal(NamedTuple):
    target_id: str
    records: int
    keys: list[str] | None  # None for the whole target
    before: float | None = None  # only records that were tuned before this Unix time
    jobs: int = 0
    misses: int = 0
    workers: Sequence[str] = ()  # of a whole target, which they will make known again

    def covers(self, found: Record | Miss) -> bool:
        if self.before is None:
            return found != ABSENT
        return isinstance(found, Record) and found.evidence.tuned_at < self.before

    def __str__(self) -> str:
        counts = {"record(s)": self.records, "job(s)": self.jobs, "miss(es)": self.misses}
        parts = ", ".join(f"{count} {what}" for what, count in counts.items() if count or what == "record(s)")
        return f"{parts} of {self.target_id}" + (", and the target itself" if self.keys is None else "")


@takes_optional_workload
def forget(
    workload: Workload | None,
    key: options.Keys = None,
    target: options.Target = None,
    pool: options.Pool = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Only records tuned longer ago than this: 12h, 90d or 8w.")
    ] = None,
    stale: Annotated[
        bool,
        typer.Option("--stale", help="Only targets that nothing has used for 7 days."),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be removed, and remove nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    url: options.Url = None,
    json: options.Json = False,
) -> None:
    """Remove the records of the problems named, or those of an age; else all of --target, or of --stale. Bans stay."""
    config, keys = writable(url), named_keys(workload, key)
    given = named_target(config, target, pool)
    before = None if older_than is None else time.time() - _parse_age(older_than)
    if keys is None and given is None and before is None and not stale:
        raise BadInput("say what to forget: a workload, --key KEY, --older-than AGE, --stale or a whole --target ID")
    removals = choose_removals(config, given, keys, before, stale=stale)
    if config.url:
        removals = [_in_fleet(config, removal, remove=False) for removal in removals]
    for each in removals:
        if each.workers:
            names = printable(", ".join(each.workers))
            note(f"{each.target_id} has live workers, which will make it known again: {names}")
    if removals and not dry_run:
        if not yes:
            _confirm(f"Remove {', and '.join(map(str, removals))} from {describe_store(config)}?")
        removals = [remove(config, removal) for removal in removals]
    if json:
        rows = [
            {"target": each.target_id, "whole": each.keys is None}
            | {name: getattr(each, name) for name in ("records", "jobs", "misses", "workers")}
            for each in removals
        ]
        only = removals[0].target_id if len(removals) == 1 else None
        removed = 0 if dry_run else sum(each.records for each in removals)
        print_json({"target": only, "removed": removed, "dry_run": dry_run, "targets": rows})
        return
    for each in removals:
        print("Would remove" if dry_run else "Removed", each)
    if not removals:
        print("There is nothing to forget")


def choose_removals(
    config: Settings, target_id: str | None, keys: list[str] | None, before: float | None, *, stale: bool
) -> list[Removal]:
    """Each condition narrows the others."""
    with open_library(config) as library:
        known = {each.id: each.records for each in library.targets()}
        chosen = list(known)
        if target_id is not None or (keys is not None and not stale):
            chosen = [choose_target(target_id, known)]
            require_known(chosen[0], known)
        if stale:
            chosen = _stale(config, chosen)
        if keys is None and before is None:
            return [Removal(each, known[each], None) for each in chosen]
        removals = [_some_records(library, Removal(each, 0, keys, before)) for each in chosen]
        return [removal for removal in removals if removal.keys]


def _some_records(library: PlanReader, removal: Removal) -> Removal:
    keys = library.keys(removal.target_id) if removal.keys is None else removal.keys
    covered = [key for key, found in library.by_key(removal.target_id, keys) if removal.covers(found)]
    # Problems that are named lose their failed jobs too, so they count even without a record.
    return removal._replace(records=len(covered), keys=keys if removal.before is None else covered)


def _stale(config: Settings, target_ids: Sequence[str]) -> list[str]:
    """A pool that has scaled to zero has no worker, and its plans are still in use."""
    from pretune.jobs.fleet import open_fleet

    if not config.url:
        raise BadInput("--stale needs the fleet's Redis, which knows when targets were used; else use --older-than")
    with open_fleet(config) as fleet:
        live, used = fleet.live_targets(), fleet.used_targets()
    for target_id in target_ids:
        if target_id in used and target_id not in live:
            note(f"{target_id} stays: it has no worker, but it has been used in the last 7 days.")
    return [target_id for target_id in target_ids if target_id not in live and target_id not in used]


def remove(config: Settings, removal: Removal) -> Removal:
    """Returns it with the numbers that went. A record that has been retuned meanwhile is no longer old."""
    target_id, keys = removal.target_id, removal.keys
    if config.url:
        removal = _in_fleet(config, removal, remove=True)
    with open_store(config) as store:
        removed = store.forget_target(target_id) if keys is None else store.forget(target_id, keys, removal.covers)
    return removal._replace(records=removed)


def _parse_age(text: str) -> float:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d{1,6})?) ?(h|hours?|d|days?|w|weeks?)", text.strip().lower(), re.ASCII)
    if not match:
        raise BadInput(f"--older-than: expected hours, days or weeks, as in 12h, 90d or 8w; got {reprlib.repr(text)}")
    return float(match[1]) * _UNIT_S[match[2][0]]


def _in_fleet(config: Settings, removal: Removal, *, remove: bool) -> Removal:
    """Count or remove its jobs. A failed one would keep its problem from being submitted again."""
    from pretune.cache.misses import count_misses
    from pretune.jobs.fleet import open_fleet
    from pretune.jobs.pools import drop_pools

    with open_fleet(config) as fleet:
        jobs = fleet.jobs(removal.target_id)
        if removal.keys is not None:
            failed = sorted(set(jobs.keys("failed")).intersection(removal.keys))
            return removal._replace(jobs=jobs.cancel(failed) if remove else len(failed))
        workers, counts = jobs.workers(), jobs.counts()
        if remove and not workers:
            drop_pools(fleet.queue, removal.target_id)
        abandoned = 0 if workers else counts.running
        total = jobs.clear() if remove else counts.queued + sum(counts.failed.values()) + abandoned
        return removal._replace(jobs=total, misses=count_misses(fleet.cache, removal.target_id), workers=workers)


def _confirm(question: str) -> None:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        note("")
        raise BadInput("nothing was removed, since there was no answer; --yes removes without asking")
    if answer.strip().lower() not in ("y", "yes"):
        raise PretuneError("nothing was removed")
