"""Find and kill all the processes of a program."""

import signal
import time
from contextlib import suppress

import psutil

_DYING_S = 30.0


def is_alive(pid: int) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False


def local_ranks(pid: int) -> int:
    """How many ranks torchrun started on this machine, if this process is one of them."""
    with suppress(psutil.Error, KeyError, ValueError):
        return int(psutil.Process(pid).environ()["LOCAL_WORLD_SIZE"])
    return 1


def processes_of(command: int | None, run: str) -> list[psutil.Process]:
    """The command with its descendants, parents first. Orphans are known by PRETUNE_RUN, whose value is `run`."""
    found: dict[psutil.Process, None] = {}
    for pid in [command, *psutil.pids()] if command else psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process not in found and (pid == command or process.environ().get("PRETUNE_RUN") == run):
                found |= dict.fromkeys([process, *process.children(recursive=True)])
    return [process for process in found if is_alive(process.pid)]


def kill_all(command: int | None, run: str) -> None:
    """All are stopped before any is killed, so that none sees another die and acts on it."""
    stopped: list[psutil.Process] = []
    while running := [process for process in processes_of(command, run) if process not in stopped]:
        _send(running, signal.SIGSTOP)
        stopped += running
    killed = _send(stopped[::-1], signal.SIGKILL)
    deadline = time.monotonic() + _DYING_S
    while any(map(is_alive, killed)) and time.monotonic() < deadline:  # until then they hold their GPUs and ports
        time.sleep(0.02)


def _send(processes: list[psutil.Process], number: int) -> list[int]:
    """Returns the ids of those that were reached."""
    reached = []
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
            reached.append(process.pid)
    return reached
