"""The targets that Redis knows: those with workers or plans, and those that runtimes have asked for."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pretune.cache import keys
from pretune.cache.reading import KnownTarget, batches
from pretune.cache.stored import is_later_envelope
from pretune.schema import wire
from pretune.schema.errors import BadInput, DamagedData
from pretune.schema.target import Target, TargetInfo

if TYPE_CHECKING:
    import redis

MAX_RUNTIME_TARGETS = 100
RUNTIME_MEMORY_S = 7 * 86400
NOTES_KEPT_S = 30 * 86400  # after a target's last note


def register(client: redis.Redis, info: TargetInfo) -> None:
    """A worker announces its target. Calling it again is harmless, and mends a Redis that has lost its data."""
    pipeline = client.pipeline(transaction=False)
    pipeline.hset(keys.TARGETS, info.target.id, wire.pack(info))
    pipeline.zadd(keys.WORKERS_SEEN, {info.target.id: client.time()[0]})
    pipeline.execute()


def add(client: redis.Redis, info: TargetInfo) -> None:
    """Make a target known with no worker. What is known of it already stays, unless that is only its name."""
    bare = TargetInfo(info.target)
    if client.hsetnx(keys.TARGETS, info.target.id, wire.pack(info)) or info == bare:
        return
    stored: Any = client.hget(keys.TARGETS, info.target.id)
    if _info(info.target, stored) == bare and not is_later_envelope(stored or b""):
        client.hset(keys.TARGETS, info.target.id, wire.pack(info))


def known_targets(client: redis.Redis) -> list[KnownTarget]:
    """Every target that has had a worker or a record, by id."""
    pipeline = client.pipeline(transaction=False)
    pipeline.hgetall(keys.TARGETS)
    pipeline.zrange(keys.WORKERS_SEEN, 0, -1, withscores=True)
    infos, seen = pipeline.execute()
    targets, last_seen = parse_ids(sorted(infos)), dict(seen)
    for target in targets.values():
        pipeline.hlen(keys.plans(target.id))
        pipeline.hget(keys.ATTACHMENT_USES, keys.baseline_mark(target.id))
    return [
        KnownTarget(_info(target, infos[name]), records, last_seen.get(name), max(records - int(timed or 0), 0))
        for (name, target), (records, timed) in zip(targets.items(), batches(pipeline.execute(), 2), strict=True)
    ]


def runtime_targets(client: redis.Redis) -> dict[Target, float]:
    """The targets that runtimes have asked for in the last week, whether known or not, and when they last did."""
    rows: Any = client.zrevrange(keys.RUNTIMES_SEEN, 0, MAX_RUNTIME_TARGETS - 1, withscores=True)
    now, stamps = client.time()[0], dict(rows)
    targets, pipeline = parse_ids(stamps), client.pipeline(transaction=False)
    for target in targets.values():
        pipeline.ttl(keys.counts(target.id))
    # A runtime stamps its target by its own clock, which may be behind. Its counts expire by Redis's.
    seen = {
        target: min(max(stamps[name] if math.isfinite(stamps[name]) else 0, now + ttl - NOTES_KEPT_S), now)
        for (name, target), ttl in zip(targets.items(), pipeline.execute(), strict=True)
    }
    return {target: at for target, at in seen.items() if at > now - RUNTIME_MEMORY_S}


def parse_ids(names: Iterable[bytes]) -> dict[bytes, Target]:
    """The targets of those names that are ids."""
    targets = {}
    for name in names:
        try:
            target = Target.parse(name.decode("latin-1"))
        except BadInput:
            continue
        if target.id.encode() == name:
            targets[name] = target
    return targets


def near_misses(target: Target, others: Iterable[Target]) -> list[str]:
    """For each of `others` that is the same GPU with other library versions, a phrase that says what differs."""
    return [
        f"{other.id} ({'; '.join(target.differences(other))})"
        for other in others
        if other.model == target.model and other != target
    ]


def _info(target: Target, data: Any) -> TargetInfo:
    """The id alone is enough to serve plans, so a damaged description costs only its extras."""
    try:
        info = wire.unpack(data or b"", TargetInfo, "target")
    except DamagedData:
        return TargetInfo(target)
    return info if info.target == target else TargetInfo(target)
