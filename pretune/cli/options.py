"""The options that several commands share, and reading their values."""

import functools
import inspect
import re
import reprlib
from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer

from pretune.jobs.job import MAX_WORKSPACE_LIMIT
from pretune.schema.errors import BadInput
from pretune.schema.record import Effort

Url = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="The fleet's Redis. Use PRETUNE_URL for one with a password."),
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
Target = Annotated[
    str | None, typer.Option("--target", metavar="ID", help="A target id, as `pretune target` prints it.")
]
FromTarget = Annotated[
    str | None,
    typer.Option(metavar="ID", help="In place of a workload, the problems that this target has records for."),
]
Targets = Annotated[
    list[str] | None, typer.Option("--target", metavar="ID", help="A target id. May be given several times.")
]
Pool = Annotated[str | None, typer.Option("--pool", metavar="NAME", help="A worker pool, in place of its target's id.")]
Pools = Annotated[
    list[str] | None,
    typer.Option("--pool", metavar="NAME", help="A worker pool, in place of its target's id. Repeatable."),
]
MinCoverage = Annotated[
    str | None,
    typer.Option(
        metavar="FRACTION", help="Exit with 1 if less of the workload's calls have a usable record: 0.95, or 95%."
    ),
]


Keys = Annotated[
    list[str] | None, typer.Option("--key", metavar="KEY", help="A problem's key, in place of a workload. Repeatable.")
]
SearchEffort = Annotated[
    Effort | None,
    typer.Option(case_sensitive=False, help="How hard to search; standard by default. A higher effort retunes."),
]
Workspace = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="A candidate's most scratch memory. By default 1GiB, or the baseline's."),
]
Devices = Annotated[
    list[str] | None,
    typer.Option("--device", metavar="N|all|cpu", help="GPU indices, such as 0 or 0,2. By default, all."),
]
Device = Annotated[str, typer.Option("--device", metavar="N|cpu", help="A GPU's index, or cpu.")]
Retry = Annotated[bool, typer.Option("--retry-failed", help="Give failed jobs another three tries.")]
Force = Annotated[bool, typer.Option("--force", help="Tune again what has a record.")]
Complete = Annotated[
    bool, typer.Option("--complete", help="In place of a workload, every record that must be timed or verified again.")
]
Budget = Annotated[
    str | None, typer.Option(metavar="TIME", help="The most GPU time for each target, such as 60s, 5m or 2h.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the jobs and their GPU time, and do nothing.")]
ServedPool = Annotated[str | None, typer.Option(metavar="NAME", help="The worker pool that serves this target.")]
Command = Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)]
Rounds = Annotated[int, typer.Option(metavar="N", min=2, max=1000, help="Turns each way.")]
TurnSteps = Annotated[int, typer.Option(metavar="STEPS", min=1, max=10**6, help="Timed steps in a turn.")]
TensorDevice = Annotated[Literal["cuda", "cpu"], typer.Option(help="cpu tries the loop out with no GPU.")]
JsonLogs = Annotated[bool, typer.Option("--json", help="Log one JSON object a line.")]

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,6})?) ?(?:([kmgt])(i?))?(b?)", re.ASCII)


def parse_size(text: str) -> int:
    """Bytes. kB, MB and GB count in thousands; KiB, MiB and GiB, or K, M and G alone, in 1024s."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match:
        number, prefix, binary, byte = match.groups()
        size = int(float(number) * (1000 if byte and not binary else 1024) ** " kmgt".index(prefix or " "))
        if size <= MAX_WORKSPACE_LIMIT:
            return size
    raise BadInput(
        f"--workspace-limit: expected a size up to 1TiB, such as 0, 256MiB or 1GiB; got {reprlib.repr(text)}"
    )


def parse_limit(text: str | None) -> int | None:
    return None if text is None else parse_size(text)


def parse_budget(text: str | None) -> float | None:
    """Seconds, which is also what a bare number means."""
    if text is None:
        return None
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?(s?|m|min|h)", text.strip().lower(), re.ASCII):
        return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)
    raise BadInput(f"--budget: expected a time such as 90s, 5m or 1.5h; got {reprlib.repr(text)}")


def gathering(
    command: Callable[..., None], name: str, read: Callable[..., Any], *replacing: inspect.Parameter
) -> Callable[..., None]:
    """The command with the parameters of `read` in place of its own `name`, for which it is given what `read` returns.
    `replacing` declares some of those parameters differently."""
    gathered = dict(inspect.signature(read).parameters) | {each.name: each for each in replacing}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        value = read(**{each: arguments.pop(each) for each in gathered})
        command(**arguments, **{name: value})

    own = [each for each in inspect.signature(command).parameters.values() if each.name != name]
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *gathered.values())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
