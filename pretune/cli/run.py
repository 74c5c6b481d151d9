"""`pretune run`."""

import os
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer

import pretune
from pretune.cache.atomic import replacing
from pretune.cli.common import UrlOption, note
from pretune.cli.fleet_options import parse_size
from pretune.schema.errors import BadInput
from pretune.schema.problem import problem_fields, workload_line
from pretune.workloads import read_workloads

_STARTUP = Path(pretune.__file__).parent / "torch" / "startup"
_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    record: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the problems seen, with counts.")] = None,
    prefetch: Annotated[list[str] | None, typer.Option(metavar="WORKLOAD", help="Load these plans at start.")] = None,
    wait: Annotated[bool, typer.Option(help="With --no-wait, PyTorch runs a call until its plan arrives.")] = True,
    hand_back: Annotated[bool, typer.Option(help="Give an operator back to PyTorch if its plans do not pay.")] = True,
    list_plans: Annotated[bool, typer.Option("--list-plans", help="At exit, list the plans used.")] = False,
    workspace_limit: Annotated[
        str, typer.Option(metavar="SIZE", help="The most scratch memory for a call.")
    ] = "256MiB",
    device: Annotated[Literal["cuda", "cpu"], typer.Option(help="cpu tries the loop out with no GPU.")] = "cuda",
    url: UrlOption = None,
    replay: Annotated[
        Literal["auto", "always", "never"],
        typer.Option(help="Replay launches that repeat. always: no other thread synchronizes the device."),
    ] = "auto",
) -> None:
    """Run a PyTorch program, and the Python processes that it starts, with the tuned plans. Exits as it does."""
    items = read_workloads(prefetch).items if prefetch else []
    options: dict[str, object] = {"wait": wait, "hand_back": hand_back, "list_plans": list_plans, "device": device}
    options |= {"workspace_limit": parse_size(workspace_limit), "prefetch": [problem_fields(i.problem) for i in items]}
    options |= {} if replay == "auto" else {"replay": replay}  # the program's pretune may be an earlier one
    if record and (record.is_dir() or not os.access(record.parent, os.W_OK)):
        raise BadInput(f"--record: cannot write {record}")  # now, and not after hours of training
    with tempfile.TemporaryDirectory(prefix="pretune-run-") as folder:
        handover = Path(folder, "options.json")
        handover.write_bytes(msgspec.json.encode(options | {"_record_into": folder if record else None}))
        search = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
        status = _wait_for(
            command, {"PYTHONPATH": search, "PRETUNE_RUN": str(handover)} | ({"PRETUNE_URL": url} if url else {})
        )
        if record:
            _merge(sorted(Path(folder).glob("*.jsonl")), record, device)
    raise typer.Exit(status if status >= 0 else 128 - status)


def _wait_for(command: list[str], variables: dict[str, str]) -> int:
    try:
        child = subprocess.Popen(command, env=os.environ | variables, close_fds=False)
    except OSError as error:
        raise BadInput(f"cannot run {command[0]!r}: {error.strerror}") from error
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the child too
    for number in _FORWARDED:
        signal.signal(number, lambda received, _: child.send_signal(received))
    return child.wait()


def _merge(parts: list[Path], record: Path, device: str) -> None:
    if not parts:
        note(f"pretune: the command made no convolution or matrix product on {device}; {record} was not written")
        return
    items = read_workloads([str(part) for part in parts]).items
    with replacing(record) as file:
        file.writelines(workload_line(item.problem, item.count) for item in items)
    tune = shlex.join(["pretune", "tune", str(record), *(["--device", "cpu"] if device == "cpu" else [])])
    note(f"pretune: {len(items)} problems recorded; tune them with `{tune}`")
