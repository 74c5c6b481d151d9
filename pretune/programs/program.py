"""Start a command so that every Python process under it is served, wait for its steps, and end it."""

import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from pretune.cache.scratch import scratch_folder
from pretune.programs.handover import HOOKED, ORDERS, REFUSAL, STEPPING, Handover, Orders
from pretune.programs.holding import Gate
from pretune.programs.processes import is_alive, kill_all, local_ranks, processes_of
from pretune.programs.signals import SignalRelay
from pretune.schema.errors import BadInput, PretuneError

GRACE_S = 30.0  # for a process that lags behind the others, or that the command left in the background
_POLL_S = 0.05
_DRAIN_S = 0.2  # for a `tee` or a launcher to pass the last output on
_STARTUP = Path(__file__).parents[1] / "torch" / "startup"
NOT_HOOKED = (
    "no process was hooked, so pretune did nothing. The command must import torch in a Python that has pretune"
    " installed, and keep PRETUNE_RUN in its environment"
)


@dataclass(frozen=True)
class UserProgram:
    command: Sequence[str]
    options: dict[str, Any]  # for `pretune.torch.enable`
    url: str | None = None


class RunningProgram:
    def __init__(
        self, child: "subprocess.Popen[bytes]", relay: SignalRelay, folder: Path, gate: Gate | None, strict: bool
    ) -> None:
        self.folder = folder  # where its processes leave their files
        self._child, self._relay, self._gate = child, relay, gate
        self._run = str(folder / ORDERS)
        self._needs_killing = gate is not None
        self._heeds_refusals = strict or gate is not None

    @property
    def was_hooked(self) -> bool:
        return (self.folder / HOOKED).exists()

    @property
    def interrupted_by(self) -> int | None:
        return self._relay.ending

    @property
    def status(self) -> int:
        """As a shell gives it. That of a program which is held is 0, unless a signal has asked for its end."""
        if (status := self._child.poll()) is None:
            status = -(self.interrupted_by or 0)
        return status if status >= 0 else 128 - status

    def wait(self) -> bool:
        """Returns True once the processes that take steps are held, and False if the program ends first."""
        first_held = exited = None
        while True:
            time.sleep(_POLL_S)
            if running := self._child.poll() is None:
                self._relay.pass_on(self._child)
            if self._heeds_refusals:
                self._raise_refusal()
            if self._gate is None:
                if running:
                    continue
                return False
            now, held = time.monotonic(), self._gate.held()
            begun = {int(path.stem) for path in self.folder.glob(f"*{STEPPING}")}
            stepping = set(filter(is_alive, begun))
            if held:
                first_held = first_held or now
                if (stepping <= held and len(begun) >= local_ranks(min(held))) or now > first_held + GRACE_S:
                    time.sleep(_DRAIN_S)
                    return True
            elif not running and (self.interrupted_by or not stepping):
                exited = exited or now
                if (begun and not self.interrupted_by) or self._has_no_process():
                    self._needs_killing = False  # it came to its own end, and what it left running is its own affair
                    return False
                if now > exited + GRACE_S:
                    return False

    def resume(self) -> None:
        """Let the processes that are held go on."""
        assert self._gate
        self._gate = self._gate.open()

    def end(self) -> None:
        """Kill what is left of a program that was to be cut short. None of its code runs any more."""
        if self._needs_killing:
            self._needs_killing = False
            kill_all(self._child.pid if self._child.poll() is None else None, self._run)
        if self._gate:
            self._gate.close()
        self._child.wait()

    def _has_no_process(self) -> bool:
        """It looks twice, since a process shows no environment while it starts another program."""
        if processes_of(None, self._run):
            return False
        time.sleep(_POLL_S)
        return not processes_of(None, self._run)

    def _raise_refusal(self) -> None:
        for path in self.folder.glob(f"*{REFUSAL}"):
            if reason := path.read_text(errors="replace"):
                self._needs_killing = True
                raise PretuneError(f"{reason}. The program was ended")


@contextmanager
def started(program: UserProgram, orders: Orders, *, stdout: int | None = None) -> Iterator[RunningProgram]:
    """Within the block the program's folder is there, and no signal interrupts. The program ends with the block."""
    with ExitStack() as stack:
        relay = stack.enter_context(SignalRelay())
        try:
            folder = stack.enter_context(scratch_folder("run"))
            (folder / ORDERS).write_bytes(msgspec.json.encode(Handover(program.options, orders)))
            gate = stack.enter_context(closing(Gate(folder))) if orders.cut_short else None
        except OSError as error:
            raise PretuneError(f"cannot write temporary files: {error.strerror}. Set TMPDIR elsewhere") from error
        search = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
        variables = {"PYTHONPATH": search, "PRETUNE_RUN": str(folder / ORDERS)}
        variables |= {"PRETUNE_URL": program.url} if program.url else {}
        variables |= {"PYTHONUNBUFFERED": "1"} if gate else {}  # launchers and loaders are killed with no warning
        try:
            child = subprocess.Popen(program.command, env=os.environ | variables, stdout=stdout, close_fds=False)
        except OSError as error:
            raise BadInput(f"cannot run {program.command[0]!r}: {error.strerror}") from error
        running = RunningProgram(child, relay, folder, gate, bool(program.options.get("strict")))
        stack.callback(running.end)
        yield running
