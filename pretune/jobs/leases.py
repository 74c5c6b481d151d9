"""The lease that keeps two workers from timing on one GPU at once."""

import errno
import socket
import threading
from contextlib import suppress
from pathlib import Path

from redis import Redis, RedisError

_TAKE = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
redis.call('DEL', KEYS[1]) -- as a first write, this lets the SET through on a full Redis
if ARGV[2] ~= '0' then redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2]) end
return 1
"""


class GpuLease:
    """Held in two places: in Redis for the fleet, and on the machine for commands with another Redis or none.

    On the machine it is the name of an abstract socket, which has no file or owner and is freed when its process dies.
    Such names are per network namespace, so that is the holder in Redis: whoever has the name succeeds a dead holder
    from its own namespace at once.
    """

    def __init__(self, client: Redis | None, uuid: str | None, lease_s: float) -> None:
        self._script = client.register_script(_TAKE) if client else None
        self._uuid = uuid
        self._lease_ms = int(lease_s * 1000)
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._holder = f"{socket.gethostname()}:{boot}:{Path('/proc/self/ns/net').stat().st_ino}"
        self._name: socket.socket | None = None
        self._lock = threading.RLock()
        self._held = False
        self.lost = False  # since it was taken, someone else has had it

    def take(self) -> bool:
        """Take the lease if it is free. The cpu needs none."""
        with self._lock:
            if self._uuid is None:
                return True
            self._held, self.lost = self._take_name() and self._set(self._lease_ms), False
            return self._held

    def renew(self) -> None:
        with self._lock:
            if self._held and not self._set(self._lease_ms):
                self.lost = True

    def release(self) -> None:
        with self._lock:
            self._held = False
            if self._name is not None:
                with suppress(RedisError):  # it runs out by itself
                    self._set(0)
                self._name.close()
                self._name = None

    def _take_name(self) -> bool:
        if self._name is None:
            name = socket.socket(socket.AF_UNIX)
            try:
                name.bind(f"\0pretune:gpu:{self._uuid}")
            except OSError as error:
                name.close()
                if error.errno != errno.EADDRINUSE:
                    raise
                return False
            self._name = name
        return True

    def _set(self, lease_ms: int) -> bool:
        return self._script is None or bool(self._script([f"pretune:gpu:{self._uuid}"], [self._holder, lease_ms]))
