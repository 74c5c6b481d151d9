"""Pools: names that an operator chooses for groups of workers, before any of them has told its target."""

import re
import reprlib
from typing import Any

from redis import Redis

from pretune.schema.errors import BadInput

POOLS = "pretune:jobs:pools"


def check_pool_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        raise BadInput(f"{reprlib.repr(name)} is not a pool name: use up to 63 letters, digits, '.', '_' and '-'")
    return name


def join_pool(client: Redis, name: str, target_id: str, *, replace: bool) -> None:
    (client.hset if replace else client.hsetnx)(POOLS, name, target_id)


def pool_targets(client: Redis) -> dict[str, str]:
    stored: Any = client.hgetall(POOLS)
    return {name.decode(): target.decode() for name, target in stored.items()}


def drop_pools(client: Redis, target_id: str) -> None:
    if names := [name for name, served in pool_targets(client).items() if served == target_id]:
        client.hdel(POOLS, *names)
