"""Bringing a Redis that an earlier release wrote to today's keys.

Format 2 kept some ops' records, misses and jobs under second keys, with a `2` in their names. Each of those is emptied
into today's key, a batch at a time and each batch atomically. Nothing marks a migration as done, so any number of
processes may run it, be killed and run it again. Where there is nothing to move, it only reads.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import redis
from redis.exceptions import NoPermissionError

from pretune.cache import keys, targets
from pretune.schema.errors import PretuneError

_SECOND_TARGETS = "pretune:plans:2:targets"

# What the keys hold: a sorted set, whose scores add up; a hash; or a hash of lists of words, which are joined.
_Move = tuple[str, str, Literal["scores", "values", "words"]]

# Returns whether any is left. Each removal comes first, so that a full Redis lets the script through.
_MOVE = """
local old, new, kind = KEYS[1], KEYS[2], ARGV[1]
local life = redis.call('PTTL', old)
local rows = kind == 'scores' and redis.call('ZPOPMIN', old, 200) or redis.call('HRANDFIELD', old, 200, 'WITHVALUES')
for i = 1, #rows, 2 do
  local name, value = rows[i], rows[i + 1]
  if kind == 'scores' then
    redis.call('ZINCRBY', new, value, name)
  else
    redis.call('HDEL', old, name)
    local before = kind == 'words' and redis.call('HGET', new, name)
    redis.call('HSET', new, name, before and before .. ' ' .. value or value)
  end
end
if life > 0 then redis.call('PEXPIRE', new, life) end
return redis.call('EXISTS', old)
"""
_MOVE_TARGET = "redis.call('HDEL', KEYS[1], ARGV[1]) redis.call('HSETNX', KEYS[2], ARGV[1], '')"


def migrate_cache(client: redis.Redis) -> None:
    pipeline: Any = client.pipeline(transaction=False)
    pipeline.hgetall(_SECOND_TARGETS).hgetall(keys.TARGETS).zrange(keys.RUNTIMES_SEEN, 0, -1)
    second, known, noted = pipeline.execute()
    for target in targets.parse_ids(second).values():
        with _naming_the_role():
            _move(client, [(f"pretune:attached:2:{target.id}", keys.attached(target.id), "words")])
            _move(client, [(keys.unmigrated_plans(target.id), keys.plans(target.id), "values")])
            client.eval(_MOVE_TARGET, 2, _SECOND_TARGETS, keys.TARGETS, target.id)
    with suppress(NoPermissionError):  # the roles that cannot move misses cannot submit them either
        names = (target.id for target in targets.parse_ids({*second, *known, *noted}).values())
        _move(client, [(f"pretune:noted:misses:2:{name}", keys.misses(name), "scores") for name in names])


def migrate_jobs(client: redis.Redis, target_ids: Iterable[str]) -> None:
    for target_id in target_ids:
        jobs = f"pretune:jobs:{target_id}:"
        moves: list[_Move] = [(f"{jobs}{state}:2", jobs + state, "scores") for state in ("queued", "failed")]
        with _naming_the_role():
            moved = _move(client, [*moves, (f"{jobs}held:2", f"{jobs}held", "values")])
        if moved or client.zcard(f"{jobs}workers:2"):  # its workers are in today's key as well
            with suppress(NoPermissionError):
                client.unlink(f"{jobs}workers:2", *keys.celery_queue(f"wake:{target_id}:2"))


def _move(client: redis.Redis, moves: list[_Move]) -> bool:
    """Whether there was anything to move."""
    pipeline: Any = client.pipeline(transaction=False)
    for old, _, kind in moves:
        pipeline.zrange(old, 0, 0) if kind == "scores" else pipeline.hlen(old)
    found = [move for move, exists in zip(moves, pipeline.execute(), strict=True) if exists]
    for old, new, kind in found:
        while client.eval(_MOVE, 2, old, new, kind):
            pass
    return bool(found)


@contextmanager
def _naming_the_role() -> Iterator[None]:
    try:
        yield
    except NoPermissionError as error:
        raise PretuneError(
            "this Redis holds an earlier release's keys, which this user may not migrate."
            " Start a worker of this release, or run `pretune status` once with the role `fleet`"
        ) from error
