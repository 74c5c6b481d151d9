"""Compilations under way on other cores, and the latest results."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from pretune.backends.interface import Compiling
from pretune.schema.bounded import Recent

_KEPT = 512
_MOST_CORES = 12


def spare_cores(cpu_max: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """One core is left to the thread that times."""
    cores = len(os.sched_getaffinity(0))
    # A container with a CPU limit sees all of the node's cores, and past its quota the timing thread is stopped too.
    with suppress(OSError, ValueError):  # no limit
        quota, period = map(int, cpu_max.read_text().split())
        cores = min(cores, quota // period)
    return max(1, min(_MOST_CORES, cores - 1))


class CodeStore:
    def __init__(self) -> None:
        self._futures = Recent[str, Future[bytes]](_KEPT)

    def start(self, digest: str, submit: Callable[[], Future[bytes]]) -> Compiling:
        future = self._futures.get(digest)
        if future is None or future.cancelled():
            self._futures.discard(digest)
            future = self._futures.add(digest, submit())
        return [future]

    def result(self, digest: str) -> bytes | None:
        """The code if it is ready. After a failure too the caller compiles for itself, and so meets the error."""
        future = self._futures.get(digest)
        return (
            future.result() if future and future.done() and not future.cancelled() and not future.exception() else None
        )
