"""The inbox in Redis: a list that any program may push on, and that workers empty."""

import secrets
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, Literal, NamedTuple

import msgspec
from redis import Redis

from pretune.jobs.pools import POOLS

KEY = "pretune:inbox"
MAX_MESSAGE_BYTES = 4096

RawMessage = bytes | int  # a message, or the length of one that is too long to fetch

_SCRIPT = files("pretune.jobs").joinpath("inbox.lua").read_text()


class Verdict(NamedTuple):
    word: Literal["queued", "refused", "parked"]
    detail: str = ""  # why it is refused, or the pool that it waits for


class InboxState(msgspec.Struct, frozen=True):
    waiting: int = 0
    parked: dict[str, int] = {}  # messages for pools that have no target yet, by pool
    refused: int = 0  # over all time
    reasons: list[str] = []  # of the last week's refusals, the newest first


class Inbox:
    def __init__(self, client: Redis) -> None:
        self._client: Any = client
        self._script = client.register_script(_SCRIPT)

    def _do(self, action: str, *arguments: str | int) -> Any:
        return self._script(args=(KEY, action, *arguments))

    def push(self, messages: Sequence[bytes]) -> int:
        """Returns a ticket for `has_passed`."""
        length, taken = self._client.pipeline().rpush(KEY, *messages).hget(f"{KEY}:state", "taken").execute()
        return int(length + int(taken or 0))

    def has_passed(self, ticket: int) -> bool:
        """Whether those messages have left the inbox, taken in or lost with Redis's data."""
        length, taken = self._client.pipeline().llen(KEY).hget(f"{KEY}:state", "taken").execute()
        return not length or int(taken or 0) >= ticket

    def peek(self) -> list[RawMessage]:
        return list(self._do("peek", MAX_MESSAGE_BYTES))

    def take(self, deal_with: Callable[[list[RawMessage]], list[Verdict]]) -> int:
        """Deal with the first messages, unless another reader is at it, and say how many. It may happen twice."""
        reader = secrets.token_hex(8)
        messages = self._do("open", reader, MAX_MESSAGE_BYTES, POOLS)
        if messages:
            self._do("close", reader, *(part for verdict in deal_with(messages) for part in verdict))
        return len(messages)

    def parked(self) -> dict[str, int]:
        pools = sorted(pool.decode() for pool in self._client.smembers(f"{KEY}:parked"))
        return {pool: n for pool in pools if (n := self._client.llen(f"{KEY}:parked:{pool}"))}

    def state(self, reasons: int = 0) -> InboxState:
        pipeline = self._client.pipeline(transaction=False)
        pipeline.llen(KEY).hget(f"{KEY}:state", "refused").lrange(f"{KEY}:refused", 0, reasons)
        waiting, refused, latest = pipeline.execute()
        return InboxState(waiting, self.parked(), int(refused or 0), [reason.decode() for reason in latest[:reasons]])
