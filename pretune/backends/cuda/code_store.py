"""Compilations under way on other cores, and the latest results."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretune.backends.interface import Compiling
from pretune.schema.bounded import Recent

_KEPT = 512
_MOST_CORES = 12
_PR_SET_PDEATHSIG = 1


def spare_cores(cpu_max: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """One core is left to the thread that times."""
    cores = len(os.sched_getaffinity(0))
    # A container with a CPU limit sees all of the node's cores, and past its quota the timing thread is stopped too.
    with suppress(OSError, ValueError):  # no limit
        quota, period = map(int, cpu_max.read_text().split())
        cores = min(cores, quota // period)
    return max(1, min(_MOST_CORES, cores - 1))


class HelperProcesses:
    """For compilers that hold Python's lock. A helper opens no CUDA context, so it cannot disturb a timing."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        self._prepare = prepare
        self._pool = self._new_pool()

    def submit(self, function: Callable[..., bytes], *arguments: Any) -> Future[bytes]:
        try:
            return self._pool.submit(function, *arguments)
        except BrokenProcessPool:
            self._pool = self._new_pool()
            return self._pool.submit(function, *arguments)

    def _new_pool(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(spare_cores(), multiprocessing.get_context("spawn"), _start_helper, (self._prepare,))


def _start_helper(prepare: Callable[[], object]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    prepare()


class CodeStore:
    def __init__(self) -> None:
        self._futures = Recent[str, Future[bytes]](_KEPT)

    def start(self, digest: str, submit: Callable[[], Future[bytes]]) -> Compiling:
        future = self._futures.get(digest)
        if future is None or future.cancelled():
            self._futures.discard(digest)
            future = self._futures.add(digest, submit())
        return [future]

    def result(self, digest: str, *, wait: bool = False) -> bytes | None:
        """The code if it is ready. After a failure too the caller compiles for itself, and so meets the error."""
        future = self._futures.get(digest)
        if future is None or future.cancelled() or not (wait or future.done()):
            return None
        return None if future.exception() else future.result()
