"""What runtimes tell the fleet: the problems that they missed, and counts of hits, fallbacks and timeouts.

Any runtime may write these keys, so nothing read from them is trusted.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from pretune.cache import keys
from pretune.cache.link import Command
from pretune.cache.reading import batches
from pretune.cache.targets import MAX_RUNTIME_TARGETS, NOTES_KEPT_S
from pretune.schema import wire
from pretune.schema.errors import DamagedData, NewerVersion
from pretune.schema.problem import Problem

if TYPE_CHECKING:
    import redis

MAX_MISSES = 10_000  # for each target; the least called give way
MAX_CALLS = 10**12  # what a workload may state; more is read as this
MAX_EVENTS = 32
_MAX_PROBLEM_BYTES = 2048
_PAGE = 1000
_MAX_COUNT = 2**53
_EVENT = re.compile(rb"[a-z][a-z0-9_]{0,31}")


class Missed(NamedTuple):
    problem: Problem
    calls: int


def note_commands(target_id: str, missed: Mapping[Problem, int], events: Mapping[str, int]) -> list[Command]:
    """The commands that add one batch of notes. They use no script, so that a runtime's role needs none."""
    commands: list[Command] = []
    tallies = [
        (keys.counts(target_id), MAX_EVENTS, [(event.encode(), n) for event, n in events.items()]),
        (keys.misses(target_id), MAX_MISSES, [(wire.pack(problem), calls) for problem, calls in missed.items()]),
    ]
    for key, limit, amounts in tallies:
        if amounts:
            commands += [("ZINCRBY", key, amount, member) for member, amount in amounts]
            commands += [("ZREMRANGEBYRANK", key, 0, -limit - 1), ("EXPIRE", key, NOTES_KEPT_S)]
    commands.append(("ZADD", keys.RUNTIMES_SEEN, int(time.time()), target_id))
    commands.append(("ZREMRANGEBYRANK", keys.RUNTIMES_SEEN, 0, -MAX_RUNTIME_TARGETS - 1))
    return commands


def note(
    client: redis.Redis, target_id: str, missed: Mapping[Problem, int], events: Mapping[str, int] | None = None
) -> None:
    pipeline: Any = client.pipeline(transaction=False)
    for command in note_commands(target_id, missed, events or {}):
        pipeline.execute_command(*command)
    pipeline.execute()


def most_called(client: redis.Redis, target_id: str, limit: int = MAX_MISSES, min_calls: int = 1) -> list[Missed]:
    """The target's misses, most called first. Rubbish is removed on the way, and a later release's are left to it."""
    found: dict[Problem, int] = {}
    key, kept = keys.misses(target_id), 0
    for _ in range(2 * MAX_MISSES // _PAGE):  # bounded, since a runtime can add rubbish as fast as it is removed
        rows: Any = client.zrevrangebyscore(key, "+inf", max(min_calls, 1), kept, _PAGE, withscores=True)
        rubbish = []
        for member, calls in rows:
            if len(found) == limit:
                break
            with suppress(NewerVersion):
                if (problem := _problem(member)) and calls <= _MAX_COUNT:
                    found[problem] = min(int(calls), MAX_CALLS)
                else:
                    rubbish.append(member)
        if rubbish:
            client.zrem(key, *rubbish)
        kept += len(rows) - len(rubbish)
        if len(found) == limit or len(rows) < _PAGE:
            break
    return [Missed(*item) for item in found.items()]


def count_misses(client: redis.Redis, target_id: str) -> int:
    """How many distinct problems are noted as missed."""
    return client.zcard(keys.misses(target_id))


def count_newer(client: redis.Redis, target_id: str) -> int:
    """How many of those are a later release's. It reads them all."""
    newer = 0
    members: Any = client.zrevrange(keys.misses(target_id), 0, MAX_MISSES - 1)
    for member in members:
        try:
            _problem(member)
        except NewerVersion:
            newer += 1
    return newer


def remove(client: redis.Redis, target_id: str, problems: Iterable[Problem]) -> None:
    """Drop misses that have been dealt with. Publishing a record drops its own."""
    for batch in batches(problems):
        client.zrem(keys.misses(target_id), *map(wire.pack, batch))


def event_counts(client: redis.Redis, target_id: str) -> dict[str, int]:
    """The totals of the target's runtimes, such as hits, fallbacks and timeouts."""
    rows: Any = client.zrevrange(keys.counts(target_id), 0, MAX_EVENTS - 1, withscores=True)
    return {event.decode(): int(n) for event, n in rows if _EVENT.fullmatch(event) and 0 <= n <= _MAX_COUNT}


def _problem(member: bytes) -> Problem | None:
    try:
        problem: Problem = wire.unpack(member, Problem, "miss", _MAX_PROBLEM_BYTES)  # type: ignore[arg-type]
    except NewerVersion:
        raise
    except DamagedData:
        return None
    # Another spelling of a problem could never be removed by naming the problem.
    return problem if wire.pack(problem) == member else None
