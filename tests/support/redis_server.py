"""A real redis-server on a free loopback port, which a test can stop, restart and pause."""

import secrets
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

from pretune.cache.connection import connect


def free_port():
    """Below those that Linux gives to outgoing connections, one of which could take it before its server listens."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := 10_000 + secrets.randbelow(22_000)))
            return port


def eventually(condition, timeout_s=30):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout_s} s"
        time.sleep(0.02)
    return value


class RedisServer:
    """Started at once. It keeps an append-only file in `folder`, so a restart loses nothing unless it is asked to.

    `config` is more lines for redis.conf. With `tls`, the port speaks only TLS and `config` names the certificates.
    """

    def __init__(self, folder, *config, tls=False, sentinel=False):
        self.folder = folder
        self.port = free_port()
        self.url = f"redis{'s' * tls}://127.0.0.1:{self.port}"
        self.process = None
        self._arguments = ["--sentinel"] if sentinel else []
        self._log = folder / "redis.log"
        folder.mkdir(parents=True, exist_ok=True)
        lines = ["bind 127.0.0.1", f'dir "{folder}"', f"port {0 if tls else self.port}"]
        lines += [f"tls-port {self.port}"] if tls else []
        lines += [] if sentinel else ['save ""', "appendonly yes", "appendfsync no"]
        (folder / "redis.conf").write_text("\n".join([*lines, *config, ""]))
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def client(self):
        return connect(self.url)

    def start(self):
        program = shutil.which("redis-server")
        assert program, "the tests need redis-server on PATH; `make test` installs it"
        with self._log.open("wb") as log:
            # In a session of its own, a Ctrl-C that a test sends to its process group does not reach it.
            command = [program, self.folder / "redis.conf", *self._arguments]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        eventually(self._ready)

    def _ready(self):
        log = self._log.read_text()
        assert self.process.poll() is None, f"redis-server ended:\n{log}"
        return "Ready to accept connections" in log or "+monitor" in log

    def stop(self):
        """Shut down cleanly."""
        self.resume()
        self.process.terminate()
        self.process.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self, *, lose_data=False):
        self.stop()
        if lose_data:
            shutil.rmtree(self.folder / "appendonlydir")
        self.start()

    def pause(self):
        """Connections are still accepted, and nothing is answered."""
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def paused(self):
        self.pause()
        try:
            yield
        finally:
            self.resume()
