"""Hold a program's processes still between two steps, until the command resumes or kills them.

A process cannot just exit: its own handlers would run, or its launcher would go on or start it again. So it waits for
the lock on a gate, a file that the command has locked. The command resumes it by making the next gate before it unlocks
this one. With no next gate the command is gone, and the process kills itself.
"""

import ctypes
import fcntl
import gc
import io
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from pretune.programs.handover import REFUSAL

_LIBC = ctypes.PyDLL(None)  # its calls keep Python's lock, so that no other thread and no signal handler runs
_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_FIRST_PROCESS = os.getpid()
_gates_passed = 0


class Gate:
    """The command's side."""

    def __init__(self, folder: Path, number: int = 0) -> None:
        self._folder, self._number = folder, number
        self._file = (folder / f"gate-{number}").open("xb")
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def held(self) -> set[int]:
        """The ids of the processes that wait here."""
        return {int(path.stem) for path in self._folder.glob(f"*.held-{self._number}")}

    def open(self) -> "Gate":
        """Let them go on. Returns the gate at which they are held next."""
        following = Gate(self._folder, self._number + 1)
        self.close()
        return following

    def close(self) -> None:
        self._file.close()


def hold(folder: Path) -> None:
    """Write out this process's buffers, and stand still with all its threads. Returns only if it is resumed."""
    global _gates_passed
    _flush()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with suppress(OSError), (folder / f"gate-{_gates_passed}").open("rb") as gate:
        (folder / f"{os.getpid()}.held-{_gates_passed}").touch()
        _LIBC.flock(gate.fileno(), fcntl.LOCK_SH)
    _gates_passed += 1
    if not (folder / f"gate-{_gates_passed}").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def hold_for_good(folder: Path) -> NoReturn:
    while True:
        hold(folder)


def refuse(folder: Path, reason: str) -> NoReturn:
    """Have the command end the program at once, with this error."""
    with suppress(OSError):
        (folder / f"{os.getpid()}{REFUSAL}").write_text(reason)
    hold_for_good(folder)


def _flush() -> None:
    """A forked child leaves files alone, since their buffers may be copies of its parent's. A pipe could block."""
    files = [each for each in gc.get_objects() if type(each) in _FILES] if os.getpid() == _FIRST_PROCESS else []
    for stream in (sys.stdout, sys.stderr, *files):
        with suppress(Exception):  # closed, on a full disk, or the program's own stand-in
            if stream in (sys.stdout, sys.stderr) or stream.seekable():
                stream.flush()
