"""`pretune run`."""

import os
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import typer

from pretune.cli import options
from pretune.cli.common import note
from pretune.programs.handover import Orders
from pretune.programs.program import NOT_HOOKED, UserProgram, started
from pretune.programs.recording import RecordedRun, collect, write_recording
from pretune.schema.errors import BadInput, PretuneError
from pretune.schema.problem import problem_fields
from pretune.schema.text import printable
from pretune.workloads import read_workloads

_SCRATCH_HELP = "The most scratch memory for a call. Unset: 256MiB, or what PyTorch's takes."


def _program(
    command: options.Command,
    prefetch: Annotated[list[str] | None, typer.Option(metavar="WORKLOAD", help="Load these plans at start.")] = None,
    wait: Annotated[bool, typer.Option(help="With --no-wait, PyTorch runs a call until its plan arrives.")] = True,
    hand_back: Annotated[bool, typer.Option(help="Give an operator back to PyTorch if its plans do not pay.")] = True,
    list_plans: Annotated[bool, typer.Option("--list-plans", help="At exit, list the plans used.")] = False,
    workspace_limit: Annotated[str | None, typer.Option(metavar="SIZE", help=_SCRATCH_HELP)] = None,
    device: options.TensorDevice = "cuda",
    url: options.Url = None,
    replay: Annotated[
        Literal["auto", "always", "never"],
        typer.Option(help="Replay launches that repeat. always: no other thread synchronizes the device."),
    ] = "auto",
) -> UserProgram:
    enable_arguments = {
        "prefetch": [problem_fields(item.problem) for item in read_workloads(prefetch).items] if prefetch else [],
        "wait": wait,
        "hand_back": hand_back,
        "list_plans": list_plans,
        "workspace_limit": options.parse_limit(workspace_limit),
        "device": device,
        "replay": replay,
    }
    return UserProgram(command, enable_arguments, url)


def takes_program(command: Callable[..., None]) -> Callable[..., None]:
    """Gives it the COMMAND argument and the options of `pretune.torch.enable`, as its `program`."""
    return options.gathering(command, "program", _program)


@takes_program
def run(
    program: UserProgram,
    record: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the problems seen, with counts.")] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=10**12, help="With --record, kill it after N steps.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if no process is hooked, or the cache or its target is missing.")
    ] = False,
) -> None:
    """Run a PyTorch program, and the Python processes that it starts, with the tuned plans. Exits as it does."""
    program.options["strict"] = strict
    if steps and not record:
        raise BadInput("--steps needs --record")
    if record and ((record.exists() and not record.is_file()) or not os.access(record.parent, os.W_OK)):
        raise BadInput(f"--record: cannot write {record}")  # now, and not after hours of training
    path = record and Path(os.path.realpath(record))  # the program may remove the current folder, or a link
    with started(program, Orders(bool(record), steps)) as running:
        held, status = running.wait(), running.status
        running.end()
        if not running.was_hooked:
            note(f"pretune: {NOT_HOOKED}")
            status = status or int(strict)
        elif steps and not held:
            note(f"pretune: the program ended before {steps} steps were found")
        if record and path:
            _save(collect(running.folder), path, record, program.options["device"])
    raise typer.Exit(status)


def _save(recorded: RecordedRun, path: Path, as_typed: Path, device: str) -> None:
    if recorded.incomplete:
        note("pretune: the recording is incomplete: TMPDIR was full, or a process had too many problems")
    if not recorded.calls:
        note(f"pretune: no call that can be tuned ran on {device}; {as_typed} was not written")
        return
    try:
        kept = write_recording(recorded, path)
    except (BadInput, OSError) as error:
        spare = Path(tempfile.mkdtemp(prefix="recording-"), path.name)
        write_recording(recorded, spare)
        raise PretuneError(f"{error}. The recording is in {spare}") from error
    if kept:
        note(f"pretune: {as_typed} was replaced; the earlier file is kept as {kept}")
    if stepping := recorded.stepping:
        processes = f", summed over {len(stepping)} processes" if len(stepping) > 1 else ""
        note(f"pretune: {recorded.steps} steps of {printable(stepping[0].marker)}{processes}")
    else:
        note("pretune: the program's steps are unknown, so no figure will be given per step")
    tune = shlex.join(["pretune", "tune", str(as_typed), *(["--device", "cpu"] if device == "cpu" else [])])
    note(f"pretune: {len(recorded.calls)} problems recorded; tune them with `{tune}`")
