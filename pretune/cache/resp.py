"""A runtime's connection to Redis: pipelined commands under one deadline.

redis-py is not used here. Importing it takes longer than a runtime may wait for a dead server, and its timeouts
restart with every byte, so a server that trickles could hold a caller for ever.
"""

from __future__ import annotations

import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import hiredis

from pretune.cache.address import Address

if TYPE_CHECKING:
    from ssl import SSLContext

T = TypeVar("T")

Command = tuple[str | bytes | int, ...]

OPEN_TIMEOUT_S = 5.0
LONGEST_SLICE_S = 0.02
_BRISK_BYTES_PER_S = 20e6
_MAX_REPLY_BYTES = 128 << 20
_SWAMPED_TASKS_PER_CORE = 8
_MAX_SWAMPED_S = 3.0
_NOTICEABLE_S = 0.002


class Patience:
    """A time limit that is spent only by waiting for Redis.

    Time that this process spends waiting for a core, or for the interpreter's lock, is not the server's fault. So it is
    paid out in slices. One that is overslept costs that much less, since the thread that connects is held up alike. One
    that ends with the machine swamped is free, within a bound. Those who wait on a silent server swamp nothing.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = self._left = seconds
        self._free_s = _MAX_SWAMPED_S

    def wait(self, attempt: Callable[[float], T | None]) -> T:
        """Call `attempt` with a timeout until it returns something true, or raise TimeoutError."""
        while self._left > 0:
            # No slice is too short to be paid for: a trickle would live for ever on what its bytes earn back.
            step, start = max(min(self._left, self.seconds / 4, LONGEST_SLICE_S), _NOTICEABLE_S), time.monotonic()
            result = attempt(step)
            elapsed = time.monotonic() - start
            if elapsed > _NOTICEABLE_S and self._free_s > 0 and _swamped():
                self._free_s -= elapsed
            else:
                self._left -= elapsed if elapsed <= step else max(2 * step - elapsed, step / 4)
            if result:
                return result
        raise TimeoutError

    @property
    def spent_s(self) -> float:
        return self.seconds - self._left

    def received(self, size: int) -> None:
        """A large reply that flows briskly is not a stall."""
        self._left = min(self.seconds, self._left + size / _BRISK_BYTES_PER_S)


def _swamped() -> bool:
    """Whether far more tasks want to run, this instant, than the machine has cores."""
    try:
        runnable = int(Path("/proc/loadavg").read_bytes().split()[3].partition(b"/")[0])
    except OSError:
        return False
    return runnable > _SWAMPED_TASKS_PER_CORE * (os.cpu_count() or 1)


class Wire:
    """One open connection. After any exception it is out of step, and good only for closing."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._reader = hiredis.Reader()

    def close(self) -> None:
        # No shutdown, which would also end the connection for a process that this one was forked from.
        self._socket.close()

    def exchange(self, commands: Sequence[Command], patience: Patience) -> list[Any]:
        """One round trip. A refused command's reply is an Exception; a failed connection raises OSError."""
        unsent = memoryview(b"".join(map(hiredis.pack_command, commands)))  # type: ignore[arg-type]
        while unsent:
            unsent = unsent[self._patiently(patience, self._socket.send, unsent) :]
        replies: list[Any] = []
        size = 0
        while len(replies) < len(commands):
            data = self._patiently(patience, self._socket.recv, 1 << 18)
            size += len(data)
            patience.received(len(data))
            if size > _MAX_REPLY_BYTES:
                raise OSError("its reply is too long")
            self._reader.feed(data)
            try:
                while (reply := self._reader.gets()) is not False:
                    replies.append(reply)
            except (hiredis.ProtocolError, MemoryError):
                raise OSError("what answers there is not Redis") from None
        if len(replies) > len(commands):
            raise OSError("what answers there is not Redis")
        return replies

    def _patiently(self, patience: Patience, operation: Callable[[Any], T], argument: Any) -> T:
        def attempt(timeout_s: float) -> T | None:
            self._socket.settimeout(timeout_s)
            try:
                result = operation(argument)
            except TimeoutError:
                return None
            if not result:
                raise ConnectionResetError("it closed the connection")
            return result

        return patience.wait(attempt)


def tls_context(address: Address) -> SSLContext | None:
    """Call it on the caller's thread: a fork while another thread is importing ssl would leave that import locked."""
    if not address.tls:
        return None
    import ssl

    context = ssl.create_default_context(cafile=address.ca_file)
    if address.cert_file:
        context.load_cert_chain(address.cert_file, address.key_file, password="")  # never prompts
    return context


def open_wire(address: Address, tls: SSLContext | None) -> Wire:
    """Connect and log in. Looking a name up can block for long, so this is for a thread that nobody waits on."""
    place = address.socket_path or (_find_master(address, tls) if address.master else address.hosts[0])
    last: Command = ("SELECT", address.db) if address.db else ("PING",)
    return _open(place, tls, address.username, address.password, last)[0]


def _open(
    place: str | tuple[str, int], tls: SSLContext | None, username: str | None, password: str | None, command: Command
) -> tuple[Wire, Any]:
    """A connection, and its reply to a first command, which travels with the login."""
    wire = Wire(_connect(place, tls))
    try:
        names = (username,) if username else ()
        login: list[Command] = [("AUTH", *names, password or "")] if username or password else []
        *logged_in, reply = wire.exchange([*login, command], Patience(OPEN_TIMEOUT_S))
        if any(isinstance(answer, Exception) for answer in logged_in):
            raise PermissionError("it refused the user name or password")  # its own words may quote them
        if isinstance(reply, Exception):
            raise OSError(str(reply))
    except BaseException:
        wire.close()
        raise
    return wire, reply


def _connect(place: str | tuple[str, int], tls: SSLContext | None) -> socket.socket:
    if isinstance(place, str):
        with socket.socket(socket.AF_UNIX) as local:
            local.settimeout(OPEN_TIMEOUT_S)
            local.connect(place)
            return local.dup()
    host: Any = place[0].encode()  # as text, it would have this thread import the idna codec
    with socket.create_connection((host, place[1]), OPEN_TIMEOUT_S) as plain:
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A firewall forgets an idle connection in silence, and the next lookup would wait in vain.
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        return tls.wrap_socket(plain, server_hostname=host) if tls else plain.dup()


def _find_master(address: Address, tls: SSLContext | None) -> tuple[str, int]:
    """Ask all sentinels at once, so that a silent one delays nobody."""
    answers: queue.SimpleQueue[tuple[str, int] | Exception] = queue.SimpleQueue()

    def ask(sentinel: tuple[str, int]) -> None:
        try:
            question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", address.master or "")
            wire, reply = _open(sentinel, tls, None, address.sentinel_password, question)
            wire.close()
            answers.put((reply[0].decode(), int(reply[1])) if reply else OSError("it knows no master of that name"))
        except Exception as error:
            answers.put(error)

    for sentinel in address.hosts:
        threading.Thread(target=ask, args=(sentinel,), name="pretune-sentinel", daemon=True).start()
    for _ in address.hosts:
        if not isinstance(answer := answers.get(), Exception):
            return answer
    raise OSError(f"no sentinel named a master: {answer}")
