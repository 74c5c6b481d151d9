"""The options that `try`, `run` and `compare` share."""

from typing import Annotated, Literal

import typer

from pretune.cli.fleet_options import parse_size
from pretune.schema.problem import problem_fields
from pretune.workloads import read_workloads

CommandArgument = Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)]
PrefetchOption = Annotated[list[str] | None, typer.Option(metavar="WORKLOAD", help="Load these plans at start.")]
WaitOption = Annotated[bool, typer.Option(help="With --no-wait, PyTorch runs a call until its plan arrives.")]
HandBackOption = Annotated[bool, typer.Option(help="Give an operator back to PyTorch if its plans do not pay.")]
ListPlansOption = Annotated[bool, typer.Option("--list-plans", help="At exit, list the plans used.")]
ScratchOption = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="The most scratch memory for a call. Unset: 256MiB, or what PyTorch's takes."),
]
RoundsOption = Annotated[int, typer.Option(metavar="N", min=2, max=1000, help="Turns each way.")]
TurnStepsOption = Annotated[int, typer.Option(metavar="STEPS", min=1, max=10**6, help="Timed steps in a turn.")]
TensorDeviceOption = Annotated[Literal["cuda", "cpu"], typer.Option(help="cpu tries the loop out with no GPU.")]
ReplayOption = Annotated[
    Literal["auto", "always", "never"],
    typer.Option(help="Replay launches that repeat. always: no other thread synchronizes the device."),
]


def enable_options(
    prefetch: list[str] | None,
    wait: bool,
    hand_back: bool,
    list_plans: bool,
    workspace_limit: str | None,
    device: str,
    replay: str,
) -> dict[str, object]:
    """The arguments of `pretune.torch.enable`."""
    return {
        "prefetch": [problem_fields(item.problem) for item in read_workloads(prefetch).items] if prefetch else [],
        "wait": wait,
        "hand_back": hand_back,
        "list_plans": list_plans,
        "workspace_limit": None if workspace_limit is None else parse_size(workspace_limit),
        "device": device,
        "replay": replay,
    }
