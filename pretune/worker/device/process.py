"""A long-lived device process, seen from outside: started on demand, held to its deadlines, killed when it breaks."""

import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import IO, Literal, TypeVar

import msgspec

from pretune import settings
from pretune.schema.errors import PretuneError
from pretune.search.contract import DeviceBusy, MemoryShort, Step, Untunable
from pretune.worker import children
from pretune.worker.device.protocol import Answer, Check, Device, Raised, Reply, Request, Stepped, Tune

T = TypeVar("T")
DeviceName = int | Literal["cpu"]

FIRST_STEP = Step(None, 120.0)  # covers loading the libraries from a cold disk
_REPLIES = msgspec.msgpack.Decoder(Reply)

log = logging.getLogger(__name__)


class DeviceFault(PretuneError):
    """The device process died, hung or lost its context, and has been killed."""

    def __init__(self, reason: Literal["crashed", "hung"], candidate: str | None, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.candidate = candidate


class SearchError(PretuneError):
    """An exception in the device process. The message ends with its traceback."""


def without_traceback(detail: str) -> str:
    return detail.partition("\nTraceback")[0]


class DeviceProcess:
    def __init__(self, name: DeviceName, tick: Callable[[], None] = lambda: None) -> None:
        """`tick` is called at least twice a second while a request runs, and may raise to abandon it."""
        self.name = name
        self._tick = tick
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._has_tuned = False

    @property
    def alive(self) -> bool:
        return self._running is not None and self._running[0].poll() is None

    def start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        if self._running is None or not self.alive:
            self.close()
            ours, theirs = Pipe()
            with theirs:
                process = children.spawn_python(
                    "pretune.worker.device.main",
                    str(theirs.fileno()),
                    "cpu" if self.name == "cpu" else "0",
                    env=_pinned_to(self.name) | {"PRETUNE_BASELINE": settings.load().checked_baseline()},
                    pass_fds=[theirs.fileno()],
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                )
            threading.Thread(target=_log_output, args=(process.stdout,), daemon=True).start()
            self._running = process, ours
        return self._running

    def close(self) -> None:
        self._has_tuned = False
        if self._running is not None:
            (process, connection), self._running = self._running, None
            children.kill(process)
            connection.close()

    def check(self) -> Device:
        return self.call(Check(), Device)

    def call(self, request: Request, kind: type[T]) -> T:
        """Raises Untunable, DeviceBusy or SearchError as the process reports them, or DeviceFault."""
        try:
            reply = self._exchange(request)
        except BaseException:
            self.close()
            raise
        if isinstance(reply, Raised):
            if reply.kind == "short" and self._has_tuned:
                self.close()  # the memory that is short may be its own, and then no wait would help
            errors = {"untunable": Untunable, "busy": DeviceBusy, "short": MemoryShort, "error": SearchError}
            raise errors[reply.kind](reply.detail)
        self._has_tuned |= isinstance(request, Tune)
        return msgspec.msgpack.decode(reply.value, type=kind)

    def _exchange(self, request: Request) -> Answer | Raised:
        process, connection = self.start()
        step = FIRST_STEP
        try:
            connection.send_bytes(msgspec.msgpack.encode(request))
            while isinstance(reply := self._receive(process, connection, step), Stepped):
                step = reply.step
        except (EOFError, OSError):
            children.kill(process)
            detail = f"the device process {children.describe_exit(process.returncode)}"
            raise DeviceFault("crashed", step.candidate, detail) from None
        if isinstance(reply, Raised) and reply.kind == "lost":
            raise DeviceFault("crashed", step.candidate, reply.detail)
        return reply

    def _receive(self, process: subprocess.Popen[bytes], connection: Connection, step: Step) -> Reply:
        deadline = time.monotonic() + step.deadline_s
        while True:
            self._tick()
            left_s = deadline - time.monotonic()
            if connection.poll(min(max(left_s, 0), 0.5)):
                reply: Reply = _REPLIES.decode(connection.recv_bytes())
                return reply
            if process.poll() is not None:  # a child of its own may still hold the socket open
                raise EOFError
            if left_s <= 0:
                raise DeviceFault("hung", step.candidate, f"the device process was silent for {step.deadline_s:g} s")


def _pinned_to(name: DeviceName) -> dict[str, str]:
    """The variables that keep a process to one GPU or core. An index counts the GPUs that this process can see."""
    if name == "cpu":  # BLAS threads spin while they wait for each other, which on a busy machine ruins every timing
        return dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[name].strip() if visible else str(name)}


def _log_output(stream: IO[bytes]) -> None:
    with stream:
        for line in stream:
            if text := line.decode(errors="replace").rstrip():
                log.warning("device process: %s", text)
