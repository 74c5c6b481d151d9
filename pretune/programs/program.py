"""Start a command so that every Python process under it is served, and wait for it."""

import os
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pretune.cache.scratch import scratch_folder
from pretune.programs.handover import ENOUGH, OPTIONS, ORDERS, Orders
from pretune.programs.signals import SignalRelay
from pretune.schema.errors import BadInput, PretuneError

GRACE_S = 20.0  # for a program that has taken enough steps to end by itself, and again after SIGTERM
_POLL_S = 0.05
_STARTUP = Path(__file__).parents[1] / "torch" / "startup"


@dataclass(frozen=True)
class UserProgram:
    command: Sequence[str]
    options: Mapping[str, object]  # for `pretune.torch.enable`
    url: str | None = None


@dataclass(frozen=True)
class FinishedRun:
    status: int  # as a shell gives it, and 0 if the program was cut short
    cut_short: bool  # it had taken the steps that were wanted
    interrupted_by: int | None
    folder: Path  # what its processes left


@contextmanager
def finished_run(
    program: UserProgram, orders: Orders, *, record: bool = False, stdout: int | None = None
) -> Iterator[FinishedRun]:
    """Run the program. Within the block its folder is still there, and no signal interrupts."""
    with ExitStack() as stack:
        relay = stack.enter_context(SignalRelay())
        try:
            folder = stack.enter_context(scratch_folder("run"))
            options = {**program.options, "_record_into": str(folder) if record else None}
            (folder / OPTIONS).write_bytes(msgspec.json.encode(options))
            (folder / ORDERS).write_bytes(msgspec.json.encode(orders))
        except OSError as error:
            raise PretuneError(f"cannot write temporary files: {error.strerror}. Set TMPDIR elsewhere") from error
        search = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
        variables = {"PYTHONPATH": search, "PRETUNE_RUN": str(folder / OPTIONS)}
        variables |= {"PRETUNE_URL": program.url} if program.url else {}
        try:
            child = subprocess.Popen(program.command, env=os.environ | variables, stdout=stdout, close_fds=False)
        except OSError as error:
            raise BadInput(f"cannot run {program.command[0]!r}: {error.strerror}") from error
        status = _wait(child, relay, folder / ENOUGH)
        cut_short = (folder / ENOUGH).exists() and not relay.ending
        yield FinishedRun(0 if cut_short else status if status >= 0 else 128 - status, cut_short, relay.ending, folder)


def _wait(child: "subprocess.Popen[bytes]", relay: SignalRelay, enough: Path) -> int:
    """A process that has had enough raises SystemExit. That ends no program that catches it, or that waits for the
    thread or the pool's worker that took the steps."""
    remedies, due = [child.kill, child.terminate], None
    while (status := child.poll()) is None:
        relay.pass_on(child)
        if due is None and enough.exists():
            due = time.monotonic() + GRACE_S
        if due and remedies and time.monotonic() > due:
            remedies.pop()()
            due += GRACE_S
        time.sleep(_POLL_S)
    return status
