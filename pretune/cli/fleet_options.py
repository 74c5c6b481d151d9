"""The options that the tuning commands share, and reading their values."""

import re
import reprlib
import signal
from typing import Annotated

import typer

from pretune.backends.devices import NoGpu, list_gpus
from pretune.jobs.job import MAX_WORKSPACE_LIMIT
from pretune.schema.errors import BadInput
from pretune.schema.record import Effort
from pretune.worker.device.process import DeviceName

EffortOption = Annotated[
    Effort | None,
    typer.Option(case_sensitive=False, help="How hard to search; standard by default. A higher effort retunes."),
]
WorkspaceOption = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="A candidate's most scratch memory. By default 1GiB, or the baseline's."),
]
DevicesOption = Annotated[
    list[str] | None,
    typer.Option("--device", metavar="N|all|cpu", help="GPU indices, such as 0 or 0,2. By default, all."),
]
DeviceOption = Annotated[str, typer.Option("--device", metavar="N|cpu", help="A GPU's index, or cpu.")]
RetryOption = Annotated[bool, typer.Option("--retry-failed", help="Give failed jobs another three tries.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Tune again what has a record.")]
CompleteOption = Annotated[
    bool, typer.Option("--complete", help="In place of a workload, every record that must be timed or verified again.")
]
BudgetOption = Annotated[
    str | None, typer.Option(metavar="TIME", help="The most GPU time for each target, such as 60s, 5m or 2h.")
]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Show the jobs and their GPU time, and do nothing.")]
PoolOption = Annotated[str | None, typer.Option(metavar="NAME", help="The worker pool that serves this target.")]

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


def choose_devices(given: list[str] | None) -> list[DeviceName]:
    """Raises NoGpu if a GPU is wanted and there is none."""
    words = [word for text in given or ["all"] for word in text.lower().replace(",", " ").split() or [""]]
    words = list(dict.fromkeys(word.removeprefix("cuda:") for word in words))
    for word in words:
        if not re.fullmatch(r"all|cpu|[0-9]{1,4}", word):
            raise BadInput(f"--device: expected a GPU's index, all or cpu; got {reprlib.repr(word)}")
    devices: list[DeviceName] = ["cpu"] if "cpu" in words else []
    if words != ["cpu"]:
        present = [gpu.index for gpu in list_gpus()]
        named = [int(word) for word in words if word.isdigit()]
        if absent := [index for index in named if index not in present]:
            raise BadInput(f"--device: there is no GPU {absent[0]}; this machine has {', '.join(map(str, present))}")
        devices += present if "all" in words else dict.fromkeys(named)
    return devices


def devices_or_refusal(given: list[str] | None) -> list[DeviceName]:
    try:
        return choose_devices(given)
    except NoGpu as missing:
        raise NoGpu(f"{missing}\nTo work with NumPy on the cpu target, which tunes no GPU, add --device cpu") from None


def one_device(given: str) -> DeviceName:
    devices = devices_or_refusal([given])
    if len(devices) > 1:
        raise BadInput("--device: name one GPU's index, or cpu")
    return devices[0]


def interrupt_on_sigterm() -> None:
    """Unwind on SIGTERM, and on a hang-up that is not being ignored, as on Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
