"""Pass signals on to a child, but not those that it got too."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any, Self

_KEYS = (signal.SIGINT, signal.SIGQUIT)  # a terminal, or a notebook, sends these to the whole process group
_ENDING = (*_KEYS, signal.SIGTERM, signal.SIGHUP)
_FORWARDED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)

# A signal does not say whether it was sent to one process or to its group. So a second member of the group keeps
# these blocked, and tells whether it has one too.
_WITNESS = """
import os, signal
while number := os.read(0, 1):
    os.write(1, bytes([signal.sigtimedwait(number, 0.05) is not None]))
"""


class SignalRelay:
    """Catches signals for as long as it is open. For the main thread."""

    def __init__(self) -> None:
        self.ending: int | None = None  # the latest signal that asked for an end
        self._caught: set[int] = set()

    def __enter__(self) -> Self:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _KEYS)
        try:
            command = [sys.executable, "-I", "-S", "-c", _WITNESS]
            self._witness = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            # What is ignored, as under nohup, stays so: a child inherits that.
            heeded = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
            self._before = {number: signal.signal(number, self._catch) for number in heeded}
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self

    def __exit__(self, *_: object) -> None:
        with self._witness:
            self._witness.kill()
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def pass_on(self, child: "subprocess.Popen[bytes]") -> None:
        while self._caught:
            number = self._caught.pop()
            if not (number in _KEYS and self._reached_the_group(number) and os.getpgid(child.pid) == os.getpgrp()):
                child.send_signal(number)

    def _catch(self, number: int, _: Any) -> None:
        self._caught.add(number)
        self.ending = number if number in _ENDING else self.ending

    def _reached_the_group(self, number: int) -> bool:
        assert self._witness.stdin and self._witness.stdout
        with suppress(BrokenPipeError):
            self._witness.stdin.write(bytes([number]))
        return self._witness.stdout.read(1) == b"\1"
