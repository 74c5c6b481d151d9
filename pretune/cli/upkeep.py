"""`pretune ban`, and what it shares with `pretune forget`."""

import re
import reprlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated

import typer

from pretune import settings
from pretune.cache.library import PlanReader, open_library, open_store
from pretune.cache.reading import ABSENT, Miss
from pretune.cli import options
from pretune.cli.common import choose_target, named_target, note, print_json
from pretune.cli.workload_options import takes_optional_workload
from pretune.schema.errors import BadInput
from pretune.schema.plan import describe_plan, plan_id
from pretune.schema.problem import describe_problem, problem_key
from pretune.schema.record import Record
from pretune.schema.text import printable
from pretune.settings import Settings
from pretune.workloads import Workload


@takes_optional_workload
def ban(
    workload: Workload | None,
    plan: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="A plan id, as lookup and explain show it. Repeatable.")
    ] = None,
    key: options.Keys = None,
    target: options.Target = None,
    pool: options.Pool = None,
    url: options.Url = None,
    json: options.Json = False,
) -> None:
    """Bar a plan for good, through retunes and imports: for the problems named, or for all that now have it."""
    config, named = writable(url), named_keys(workload, key)
    plan_ids = {_hex("--plan", text, 12) for text in plan or ()}
    with open_library(config) as library:
        target_id = choose_target(named_target(config, target, pool), [known.id for known in library.targets()])
        if workload is not None:  # a plan that a range serves is its family's
            named = list(
                dict.fromkeys([*library.keys_of(target_id, workload.problems), *(named_keys(None, key) or ())])
            )
        if not plan_ids:
            raise BadInput("name the plan with --plan ID" + _plan_listing(library, target_id, named or ()))
        keys = _keys_to_ban(library, target_id, named, plan_ids)
    with open_store(config) as store:
        left = [store.ban(target_id, each, plan_ids) for each in keys]
    emptied = left.count(ABSENT)
    newer = sum(isinstance(found, Miss) and found.reason == "newer" for found in left)
    if json:
        print_json({"target": target_id, "plans": sorted(plan_ids), "keys": keys, "without_plans": emptied})
    else:
        print(f"Banned {', '.join(sorted(plan_ids))} for {len(keys)} problem(s) on {target_id}")
    if emptied:
        note(f"{emptied} now have no record, and get the heuristic's plan until they are submitted or tuned again.")
    if newer:
        note(f"{newer} have a newer release's record, which may still hold the plan: repeat the ban with that release.")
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


def writable(url: str | None) -> Settings:
    """Without keys: an untrusted record is banned or forgotten like any other."""
    config = settings.load(url)
    if config.snapshot and not config.url:
        note(f"This changes the plans in {config.home}. PRETUNE_SNAPSHOT's file stays as it is.")
    return replace(config, snapshot=None, signing_key=None, trusted_keys=None)


def named_keys(workload: Workload | None, keys: Sequence[str] | None) -> list[str] | None:
    if workload is None and not keys:
        return None
    listed = [problem_key(item.problem) for item in workload.items] if workload is not None else []
    return list(dict.fromkeys([*listed, *(_hex("--key", text, 32) for text in keys or ())]))


def _hex(flag: str, text: str, digits: int) -> str:
    if not re.fullmatch(f"[0-9a-f]{{{digits}}}", text := text.strip().lower()):
        raise BadInput(f"{flag}: expected {digits} hex digits, got {reprlib.repr(text)}; see `pretune lookup --json`")
    return text
