"""A runtime's connection to Redis: redis-py's, with one time limit for a whole round trip."""

import encodings.idna  # noqa: F401  A name lookup would import it on another thread, which a fork could leave locked.
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import redis
from redis.connection import DefaultParser

from pretune.cache.address import Address
from pretune.cache.connection import client_for
from pretune.cache.wait_budget import BACKGROUND_TIMEOUT_S, WaitBudget

_READ_BYTES = 1 << 18
_MAX_REPLY_BYTES = 128 << 20


class _LimitedParser(DefaultParser):  # type: ignore[misc, valid-type]
    """redis-py's own timeout restarts with every byte, so a server that trickles could hold a caller for ever."""

    def limit(self, budget: WaitBudget) -> None:
        self._budget, self._received = budget, 0

    def read_from_socket(self, **_: Any) -> None:
        buffered = self._reader.len()
        self._budget.wait(partial(super().read_from_socket, raise_on_timeout=False))
        self._budget.received(size := self._reader.len() - buffered)
        self._received += size
        if self._received > _MAX_REPLY_BYTES:
            raise redis.ConnectionError("its reply is too long")


class Connection:
    """Every failure is an OSError, after which it is good only for closing."""

    def __init__(self, address: Address) -> None:
        """Connect and log in. Looking a name up can block for long, so this is for a thread that nobody waits on."""
        pool = client_for(address, BACKGROUND_TIMEOUT_S).connection_pool
        options = {"parser_class": _LimitedParser, "socket_read_size": _READ_BYTES}
        self._redis: Any = pool.connection_class(**pool.connection_kwargs | options)
        self._redis._parser.limit(WaitBudget(BACKGROUND_TIMEOUT_S))
        with _as_os_errors():
            self._redis.connect()
            if not (address.password or address.db):  # else it has answered already
                self._redis.send_command("PING")
                self._redis.read_response()
            if self._redis.can_read():
                raise redis.InvalidResponse

    def close(self) -> None:
        """In a forked child, this leaves the connection open for the parent."""
        self._redis.disconnect()

    def exchange(self, commands: Sequence[tuple[Any, ...]], budget: WaitBudget) -> list[Any]:
        """One round trip. A refused command's reply is an Exception."""
        self._redis._parser.limit(budget)
        with _as_os_errors():
            self._redis.update_current_socket_timeout(budget.seconds)  # for sending
            self._redis.send_packed_command([b"".join(self._redis.pack_commands(commands))])
            return [self._reply() for _ in commands]

    def _reply(self) -> Any:
        try:
            return self._redis.read_response()
        except redis.ResponseError as refusal:
            return refusal


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except redis.TimeoutError:
        raise TimeoutError from None
    except redis.AuthenticationError:  # the server's own words may quote them
        raise PermissionError("it refused the user name or password") from None
    except (redis.InvalidResponse, MemoryError):
        raise OSError("what answers there is not Redis") from None
    except redis.RedisError as error:
        raise error.__cause__ if isinstance(error.__cause__, OSError) else OSError(str(error)) from None
