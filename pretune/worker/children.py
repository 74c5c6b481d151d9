"""Child processes that cannot outlive their parent."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def spawn_python(
    module: str, *arguments: str, env: Mapping[str, str], when_orphaned: int = signal.SIGKILL, **options: Any
) -> subprocess.Popen[bytes]:
    """Run a module in its own session, out of reach of the terminal's Ctrl-C. It has this process's import path, and
    `env` in place of any PRETUNE_ variables.

    Call this on the main thread: the child counts as orphaned as soon as the thread that started it ends.
    """
    parent = os.getpid()

    def tie_to_parent() -> None:
        _prctl(_PR_SET_PDEATHSIG, int(when_orphaned))
        if os.getppid() != parent:
            os._exit(1)

    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PRETUNE_")}
    options["env"] = {**inherited, "PYTHONPATH": os.pathsep.join(sys.path), **env}
    command = [sys.executable, "-P", "-u", "-m", module, *arguments]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=tie_to_parent, **options
    )


def kill(process: subprocess.Popen[bytes]) -> None:
    """Kill a spawned process and whatever it started."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process inside a wedged driver cannot die
            process.wait(10)


def describe_exit(returncode: int | None) -> str:
    if returncode is None:
        return "does not die"
    return f"exited with status {returncode}" if returncode >= 0 else f"died ({signal.strsignal(-returncode)})"
