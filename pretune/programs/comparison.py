"""Measure an unmodified program with and without pretune.

A first run finds the steps, and fills the caches of the disk and of compilers. Then fresh processes are started each
way. One of them goes on to switch between the two, if that is sound. If not, each of them times its own steady steps.
"""

from collections.abc import Callable, Sequence
from statistics import fmean

import msgspec

from pretune.programs.differences import Difference, difference, in_turn
from pretune.programs.handover import REPORT, Orders, Schedule, StepReport, TimedTurn, Turn
from pretune.programs.program import UserProgram, finished_run
from pretune.schema.errors import PretuneError

FEWEST_STEPS_TO_SWITCH = 24  # a warm-up each way, and three rounds
_STANDARD_ERROR = 2


class ProgramComparison(msgspec.Struct, frozen=True):
    marker: str
    processes: int
    interleaved: bool
    step: Difference | None
    first_step: Difference | None
    start_up: Difference | None
    on_peak_bytes: int | None
    off_peak_bytes: int | None
    calls: dict[str, int]  # in the first run
    notes: list[str]


def compare_program(
    program: UserProgram,
    *,
    starts: int = 3,
    rounds: int = 10,
    warmup: int | None = None,
    progress: Callable[[str], None] = lambda line: None,
) -> ProgramComparison:
    """The program's output goes to standard error. Raises KeyboardInterrupt if a signal ended it."""
    progress("finding the program's steps")
    found = _run(program, Schedule())
    marker, steps = found[0].marker, min(report.steps for report in found)
    if len(markers := {report.marker for report in found}) > 1 and not all(report.is_rank for report in found):
        raise PretuneError(f"its processes take different steps ({'; '.join(sorted(markers))}): compare one at a time")
    markers_known = tuple(sorted(markers))
    untimed = steps // 3 if warmup is None else warmup
    runs: dict[bool, list[list[StepReport]]] = {True: [], False: []}
    turns: list[TimedTurn] = []
    if not (obstacle := _obstacle(found, steps)):
        progress(f"timing {rounds} rounds of steps, on and off in turn")
        reports = _run(program, Schedule(True, markers_known, _interleaved(steps, untimed, rounds)))
        if not (obstacle := _obstacle(reports, steps)):
            runs[True], turns = [reports], reports[0].turns
    for on in in_turn(starts):
        if len(runs[on]) < starts:
            progress(f"start {len(runs[on]) + 1} of {starts} {'with' if on else 'without'} pretune")
            steady = (Turn(on, untimed, steps - 1 - steps // 3),) if obstacle and steps > 1 else ()
            runs[on].append(reports := _run(program, Schedule(on, markers_known, steady)))
            turns += _of_all_processes(reports)

    def across_starts(time_ms: Callable[[StepReport], float]) -> Difference | None:
        on, off = ([max(map(time_ms, reports)) for reports in runs[way]] for way in (True, False))
        return difference(on, off, paired=False)

    on_turns, off_turns = ([turn for turn in turns if turn.on == way] for way in (True, False))
    step = difference([turn.step_ms for turn in on_turns], [turn.step_ms for turn in off_turns], paired=not obstacle)
    calls = {kind: sum(report.calls[kind] for report in found) for kind in found[0].calls}
    notes = [f"Steps were timed in separate runs, which is noisier, since {obstacle}."] if obstacle and step else []
    notes += [] if step else ["The program ended before a steady step was timed each way."]
    if steps < FEWEST_STEPS_TO_SWITCH and step:
        notes.append("So few steps may all be warm-up: a longer run can differ.")
    if not calls["served"]:
        remedy = "record and tune the program first" if calls["missed"] else "no plan beats PyTorch"
        notes.append(f"No call was served: {remedy if any(calls.values()) else 'it made none on this device'}.")
    return ProgramComparison(
        marker,
        len(found),
        not obstacle,
        step,
        across_starts(lambda report: report.first_step_ms),
        across_starts(lambda report: report.start_up_ms),
        max((turn.peak_bytes for turn in on_turns), default=0) or None,
        max((turn.peak_bytes for turn in off_turns), default=0) or None,
        calls,
        notes,
    )


def _run(program: UserProgram, schedule: Schedule) -> list[StepReport]:
    """The reports of the processes that took steps."""
    with finished_run(program, Orders(schedule=schedule), stdout=_STANDARD_ERROR) as run:
        paths = sorted(run.folder.glob(f"*{REPORT}"))
        reports = [msgspec.json.decode(path.read_bytes(), type=StepReport) for path in paths]
    if run.interrupted_by:
        raise KeyboardInterrupt
    if reason := next((report.cannot_compare for report in reports if report.cannot_compare), None):
        raise PretuneError(f"there is nothing to compare: {reason}")
    if run.status:
        raise PretuneError(
            f"the program failed with status {run.status} {'with' if schedule.on else 'without'} pretune"
        )
    if not reports and schedule.markers:
        raise PretuneError(f"this run took no steps of {schedule.markers[0]}: each run must do the same")
    if not reports:
        raise PretuneError(
            "found no steps: the program stepped no torch.optim optimizer, and called no nn.Module twice. "
            "pretune.torch.compare(step) measures any function"
        )
    return reports


def _obstacle(reports: Sequence[StepReport], steps: int) -> str | None:
    """Why one process cannot be timed both ways."""
    if len(reports) > 1:
        return f"{len(reports)} processes take steps"
    too_few = f"only {steps} steps were seen" if steps < FEWEST_STEPS_TO_SWITCH else None
    return reports[0].cannot_switch or too_few


def _interleaved(steps: int, warmup: int, rounds: int) -> tuple[Turn, ...]:
    """Three rounds fit in the steps that the program is known to take. The step after a switch is not timed."""
    timed = (Turn(on, 1, steps // 12 - 1) for on in in_turn(rounds))
    return Turn(True, max(0, warmup - 1)), Turn(False, steps // 6), *timed


def _of_all_processes(reports: Sequence[StepReport]) -> list[TimedTurn]:
    """The mean time, and the greatest peak."""
    return [
        TimedTurn(turns[0].on, fmean(turn.step_ms for turn in turns), max(turn.peak_bytes for turn in turns))
        for turns in zip(*(report.turns for report in reports), strict=False)
    ]
