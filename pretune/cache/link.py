"""A process's one link to a Redis, which keeps an outage from costing more than one short wait.

A caller waits for Redis only while it is thought to be up. After a failure, callers are turned away at once, and a
thread reconnects and repeats the request that failed. Once that is answered in time, Redis is up again: within moments
if it was only busy, and never while it trickles.
"""

from __future__ import annotations

import os
import random
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pretune.cache.address import Address
from pretune.cache.wait_budget import LONGEST_SLICE_S, WaitBudget
from pretune.schema.text import printable

if TYPE_CHECKING:
    from pretune.cache.exchange import Connection

Command = tuple[str | bytes | int, ...]

_MAX_RETRY_PAUSE_S = 5.0
_MAX_RELAPSE_PAUSE_S = 60.0
_RELAPSE_WINDOW_S = 300.0


class Unreachable(Exception):
    def __init__(self, reason: str, *, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.timed_out = timed_out  # this caller waited in vain


class Link:
    def __init__(self, address: Address, timeout_s: float) -> None:
        # Only a runtime with a URL imports redis-py. It and the certificates load here, outside any caller's wait.
        from pretune.cache import connection, exchange

        if address.tls:
            connection.tls_context(address)
        self._open = exchange.Connection
        self.address = address
        self.failure: str | None = None  # why Redis is thought to be down
        self._timeout_s = timeout_s
        self._connection: Connection | None = None
        self._probe: Sequence[Command] = ()
        self._relapses = 0
        self._last_timeout = -_RELAPSE_WINDOW_S
        self._closed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Also run in a forked child, which has no threads and must not share a socket. It remembers an outage."""
        self._state = threading.Lock()
        self._turn = threading.Lock()  # held for a whole exchange
        self._serving: WaitBudget | None = None  # of the caller whose turn it is
        self._settled = threading.Event()  # an attempt to connect has ended
        self._connecting = False
        self._put(None)

    def connect_soon(self) -> None:
        """Have a connection made in the background, unless there is one or it is on its way."""
        with self._state:
            if self._connecting or self._closed or (self._connection and not self.failure):
                return
            self._connecting = True
            self._settled.clear()
        try:
            threading.Thread(target=self._connect, name="pretune-connect", daemon=True).start()
        except RuntimeError as error:  # out of threads, or the interpreter is ending
            self.failure, self._connecting = str(error), False
            self._settled.set()

    def close(self) -> None:
        self._closed = True
        self.failure = "the link is closed"
        self._put(None)

    def ask(self, commands: Sequence[Command], timeout_s: float, *, repeatable: bool = True) -> list[Any]:
        """The replies, from one round trip; or Unreachable. Only a `repeatable` request is repeated as a probe."""
        if not self.failure:
            turn, probe = self._turn, commands if repeatable else ()
            if not self._wait_in_line(turn, timeout_s):
                raise Unreachable(self.give_up(timeout_s, probe), timed_out=True)
            try:  # a failure is noted within the turn, so that the next in line does not wait again
                self._serving = WaitBudget(timeout_s)
                return self._with_one_retry(commands, self._serving)
            except TimeoutError:
                raise Unreachable(self.give_up(timeout_s, probe), timed_out=True) from None
            except OSError as error:
                self.failure = describe(error)
            finally:
                self._serving = None
                turn.release()
        reason = self.failure or "it has only just come back"
        self.connect_soon()
        raise Unreachable(reason)

    def give_up(self, waited_s: float, probe: Sequence[Command] = ()) -> str:
        """A caller has waited in vain, so that no other needs to. Returns the reason in words."""
        now = time.monotonic()
        if not self.failure:
            self._relapses = self._relapses + 1 if now - self._last_timeout < _RELAPSE_WINDOW_S else 0
        self._last_timeout, self._probe = now, probe or self._probe
        self.failure = reason = f"no answer within {waited_s * 1000:.0f} ms; PRETUNE_TIMEOUT_MS sets the wait"
        self.connect_soon()
        return reason

    def _wait_in_line(self, turn: threading.Lock, timeout_s: float) -> bool:
        """The line is not the server's fault. Give up only if it has kept the caller in front waiting that long."""
        while not turn.acquire(timeout=min(timeout_s / 4, LONGEST_SLICE_S)):
            if self.failure:
                raise Unreachable(self.failure)
            if (serving := self._serving) and timeout_s <= serving.spent_s < serving.seconds:  # else it gives up itself
                return False
        return True

    def _with_one_retry(self, commands: Sequence[Command], budget: WaitBudget) -> list[Any]:
        try:
            return self._exchange(commands, budget)
        except TimeoutError:
            raise
        except OSError:  # a connection that has lain idle may have been closed
            return self._exchange(commands, budget)

    def _exchange(self, commands: Sequence[Command], budget: WaitBudget) -> list[Any]:
        if not self._connection and not self.failure:
            self.connect_soon()
            budget.wait(self._settled.wait)
        with self._state:
            if self.failure or not self._connection:
                raise Unreachable(self.failure or "it has only just come back")
            connection, self._connection = self._connection, None
        try:
            replies = connection.exchange(commands, budget)
        except BaseException:
            connection.close()
            raise
        self._put(connection)
        return replies

    def _put(self, connection: Connection | None) -> None:
        with self._state:
            idle = self._connection
            surplus, self._connection = (connection or idle, None) if self._closed else (idle, connection)
        if surplus:
            surplus.close()

    def _connect(self) -> None:
        if self.failure and self._relapses:  # a server that keeps stalling gets ever fewer chances to
            time.sleep(min(0.05 * 4 ** min(self._relapses, 9), _MAX_RELAPSE_PAUSE_S))
        pause_s = 0.05
        jitter = random.Random()  # the shared generator is the program's, which may have seeded it
        while not self._closed:
            try:
                self._put(self._proven_connection())
            except Exception as error:
                self.failure = describe(error)
                self._settled.set()
                time.sleep(pause_s * jitter.uniform(0.5, 1))
                pause_s = min(2 * pause_s, _MAX_RETRY_PAUSE_S)
            else:
                with self._state:
                    self.failure, self._connecting, self._probe = None, False, ()
                    self._settled.set()
                return

    def _proven_connection(self) -> Connection:
        connection = self._open(self.address)
        try:
            if self.failure:
                connection.exchange(self._probe or [("PING",)], WaitBudget(self._timeout_s))
        except BaseException:
            connection.close()
            raise
        return connection


def describe(error: Exception) -> str:
    """An error in words fit for a terminal, though a server chose them."""
    if isinstance(error, TimeoutError):
        return "no answer in time"
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return printable(text[:200]).rstrip(".")


_links: dict[Address, Link] = {}


def shared_link(address: Address, timeout_s: float) -> Link:
    """The process's link to that server, on its way to being connected."""
    link = _links.get(address) or _links.setdefault(address, Link(address, timeout_s))
    link._timeout_s = max(link._timeout_s, timeout_s)
    if not link._turn.locked():
        link.connect_soon()
    return link


def close_links() -> None:
    while _links:
        _links.popitem()[1].close()


def _after_fork() -> None:
    for link in _links.values():
        link._start_afresh()


os.register_at_fork(after_in_child=_after_fork)
