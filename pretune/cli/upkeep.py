"""`pretune ban` and `pretune forget`."""

import re
import reprlib
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated

import typer

from pretune import settings
from pretune.cache.library import PlanReader, describe_store, open_library, open_store
from pretune.cache.reading import batches
from pretune.cli.common import (
    JsonOption,
    TargetOption,
    UrlOption,
    choose_target,
    note,
    print_json,
    printable,
    require_known,
)
from pretune.cli.workload_options import takes_optional_workload
from pretune.schema.errors import BadInput, PretuneError
from pretune.schema.plan import describe_plan, plan_id
from pretune.schema.problem import describe_problem, problem_key
from pretune.schema.record import Record
from pretune.settings import Settings
from pretune.workloads import Workload

KeysOption = Annotated[
    list[str] | None, typer.Option("--key", metavar="KEY", help="A problem's key, in place of a workload. Repeatable.")
]


@takes_optional_workload
def ban(
    workload: Workload | None,
    plan: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="A plan id, as lookup and explain show it. Repeatable.")
    ] = None,
    key: KeysOption = None,
    target: TargetOption = None,
    url: UrlOption = None,
    json: JsonOption = False,
) -> None:
    """Bar a plan for good, through retunes and imports: for the problems named, or for all that now have it."""
    config, named = _writable(url), _named_keys(workload, key)
    plan_ids = {_hex("--plan", text, 12) for text in plan or ()}
    with open_library(config) as library:
        target_id = choose_target(target, [known.id for known in library.targets()])
        if not plan_ids:
            raise BadInput("name the plan with --plan ID" + _plan_listing(library, target_id, named or ()))
        keys = _keys_to_ban(library, target_id, named, plan_ids)
    with open_store(config) as store:
        left = [store.ban(target_id, each, plan_ids) for each in keys]
    emptied = sum(not isinstance(found, Record) for found in left)
    if json:
        print_json({"target": target_id, "plans": sorted(plan_ids), "keys": keys, "without_plans": emptied})
    else:
        print(f"Banned {', '.join(sorted(plan_ids))} for {len(keys)} problem(s) on {target_id}")
    if emptied:
        note(f"{emptied} now have no record, and get the heuristic's plan until they are submitted or tuned again.")
    note("Running processes keep their plans until they refresh, and snapshots until they are exported again.")


def _keys_to_ban(library: PlanReader, target_id: str, named: list[str] | None, plan_ids: Collection[str]) -> list[str]:
    """A ban is never lifted, so an id that these problems have never had is taken for a mistake."""
    bans = library.bans(target_id)
    keys, seen = [], set()
    for key, found in library.by_key(target_id, sorted({*library.keys(target_id), *bans}) if named is None else named):
        plans = [found.heuristic, *(ranked.plan for ranked in found.plans)] if isinstance(found, Record) else []
        if held := {*map(plan_id, plans), *bans.get(key, ())}.intersection(plan_ids):
            keys.append(key)
            seen |= held
    if unknown := sorted(set(plan_ids) - seen):
        where = f"on {target_id}" if named is None else f"of those problems on {target_id}"
        raise BadInput(f"no record {where} has the plan {unknown[0]}" + _plan_listing(library, target_id, named or ()))
    return keys if named is None else named


def _plan_listing(library: PlanReader, target_id: str, keys: Sequence[str]) -> str:
    lines = []
    for _, found in library.by_key(target_id, keys[:5]):
        if isinstance(found, Record):
            lines.append(f"{describe_problem(found.problem)} has")
            lines += [f"  {plan_id(ranked.plan)}  {printable(describe_plan(ranked.plan))}" for ranked in found.plans]
    return "\n".join(["", *lines]) if lines else "; `pretune lookup` and `pretune explain` show plan ids"


@takes_optional_workload
def forget(
    workload: Workload | None,
    key: KeysOption = None,
    target: TargetOption = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    url: UrlOption = None,
    json: JsonOption = False,
) -> None:
    """Remove the records of the problems named; with none named, all of --target. Bans stay."""
    config, keys = _writable(url), _named_keys(workload, key)
    if keys is None and target is None:
        raise BadInput("say what to forget: a workload, --key KEY, or a whole target with --target ID")
    with open_library(config) as library:
        known = {each.id: each.records for each in library.targets()}
        target_id = choose_target(target, known)
        require_known(target_id, known)
        if keys is None:
            what = f"the target {target_id} with its {known[target_id]} record(s), misses and waiting jobs"
        else:
            stored = sum(data is not None for batch in batches(keys) for data in library.read(target_id, batch))
            what = f"{stored} record(s) of {target_id}"
    if not yes:
        _confirm(f"Remove {what} from {describe_store(config)}?")
    if config.url and config.broker_url:
        _forget_jobs(config.broker_url, target_id, keys)
    with open_store(config) as store:
        removed = store.forget_target(target_id) if keys is None else store.forget(target_id, keys)
    if json:
        print_json({"target": target_id, "removed": removed})
    else:
        print(f"Removed {removed} record(s) of {target_id}")


def _forget_jobs(url: str, target_id: str, keys: Sequence[str] | None) -> None:
    """A failed job would keep its problem from being submitted again, and a forgotten target's queue would linger."""
    from pretune.cache.connection import connect
    from pretune.jobs.job import Failure
    from pretune.jobs.store import JobStore

    with connect(url) as client:
        jobs = JobStore(client, target_id)
        if keys is not None:
            jobs.cancel([key for key, state in zip(keys, jobs.states(keys), strict=True) if isinstance(state, Failure)])
            return
        jobs.cancel(jobs.keys("queued") + jobs.keys("failed"))
        if workers := jobs.counts().workers:
            note(f"{target_id} still has {workers} worker(s), which will make it known again.")


def _confirm(question: str) -> None:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        note("")
        raise BadInput("nothing was removed, since there was no answer; --yes removes without asking")
    if answer.strip().lower() not in ("y", "yes"):
        raise PretuneError("nothing was removed")


def _writable(url: str | None) -> Settings:
    config = settings.load(url)
    if config.snapshot and not config.url:
        note(f"This changes the plans in {config.home}. PRETUNE_SNAPSHOT's file stays as it is.")
    return replace(config, snapshot=None)


def _named_keys(workload: Workload | None, keys: Sequence[str] | None) -> list[str] | None:
    if workload is None and not keys:
        return None
    listed = [problem_key(item.problem) for item in workload.items] if workload is not None else []
    return list(dict.fromkeys([*listed, *(_hex("--key", text, 32) for text in keys or ())]))


def _hex(flag: str, text: str, digits: int) -> str:
    if not re.fullmatch(f"[0-9a-f]{{{digits}}}", text := text.strip().lower()):
        raise BadInput(f"{flag}: expected {digits} hex digits, got {reprlib.repr(text)}; see `pretune lookup --json`")
    return text
