"""`pretune compare`."""

from typing import Annotated

import typer
from rich.table import Table

from pretune.cli import options
from pretune.cli.common import note, out, print_json
from pretune.cli.run import takes_program
from pretune.programs.comparison import Pace, ProgramComparison, compare_program
from pretune.programs.program import UserProgram
from pretune.schema.text import printable


@takes_program
def compare(
    program: UserProgram,
    starts: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=100, help="Start it N more times each way. Each may write checkpoints."),
    ] = None,
    rounds: options.Rounds = Pace.rounds,
    turn_steps: options.TurnSteps = Pace.turn_steps,
    warmup: Annotated[
        int, typer.Option(metavar="STEPS", min=0, max=10**9, help="Steps before any is timed.")
    ] = Pace.warmup,
    as_json: options.Json = False,
) -> None:
    """Measure a PyTorch program's steps with and without the tuned plans. It is started once, and killed."""
    result = compare_program(
        program, Pace(warmup, rounds, turn_steps), starts or 0, lambda line: note(f"pretune: {line}")
    )
    (print_json if as_json else show_times)(result)


def show_times(result: ProgramComparison) -> None:
    table = Table("", "without", "with pretune", "speedup (95% sure)", "", box=None, pad_edge=False)
    for label, row in (("step", result.step), ("first step", result.first_step), ("start-up", result.start_up)):
        if row:
            speedup = f"{row.speedup:.3f}x" + (" ({:.3f} to {:.3f})".format(*row.noise) if row.noise else "")
            table.add_row(label, f"{row.off_ms:,.3f} ms", f"{row.on_ms:,.3f} ms", speedup, row.verdict)
    if (off := result.off_peak_bytes) and (on := result.on_peak_bytes):
        table.add_row("peak memory", f"{off / 2**20:,.0f} MiB", f"{on / 2**20:,.0f} MiB", "", f"{on / off - 1:+.1%}")
    if table.row_count:
        out.print(table)
        print()
    rounds = f", timed in {result.step.samples} rounds of one start" if result.step and result.interleaved else ""
    steps = [f"Steps are the calls of {result.marker}{rounds}."] if result.marker else []
    print(*map(printable, [*steps, *result.notes]), sep="\n")
