"""Measure an unmodified program with and without pretune.

It is started once, warms up, and then takes its steps with pretune off and on in turn. Only a user who asks for further
starts gets them, since each may write the program's checkpoints again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import msgspec

from pretune.programs.differences import Difference, difference, in_turn
from pretune.programs.handover import REPORT, Orders, Schedule, StepReport, TimedTurn, Turn
from pretune.programs.program import NOT_HOOKED, RunningProgram, UserProgram, started
from pretune.schema.errors import PretuneError

STANDARD_ERROR = 2
_MORE_STARTS = "`--starts 3` starts the program 6 more times to time"

Start = list[StepReport]  # one for each process that took steps


@dataclass(frozen=True)
class Pace:
    """How many steps a comparison takes. The defaults make 48."""

    warmup: int = 8
    rounds: int = 8
    turn_steps: int = 2

    def switching(self) -> Schedule:
        """The last quarter of the warm-up has pretune off. The step after a switch is not timed."""
        turns = [Turn(False, max(1, self.warmup // 4))]
        for on in in_turn(self.rounds):
            turns.append(Turn(on, int(on != turns[-1].on), self.turn_steps))
        return Schedule(True, max(2, self.warmup - turns[0].untimed), tuple(turns))

    def around_tuning(self) -> Schedule:
        """The warm-up is recorded. After it the new plans warm up, and the last step has pretune off."""
        plain = self.switching()
        return Schedule(True, plain.warmup, (Turn(True, self.warmup // 2), *plain.turns, Turn(False, 1)))

    def one_way(self, on: bool, most_steps: int | None) -> Schedule:
        """For a program that cannot be switched. One that ends after `most_steps` warms up for half of them."""
        warmup, timed = max(2, self.warmup), self.rounds * self.turn_steps
        if most_steps:
            warmup = max(1, min(warmup, most_steps // 2))
            timed = min(timed, most_steps - warmup)
        return Schedule(on, warmup, (Turn(on, 0, timed),))


class ProgramComparison(msgspec.Struct, frozen=True):
    marker: str
    processes: int
    interleaved: bool
    step: Difference | None
    first_step: Difference | None
    start_up: Difference | None
    on_peak_bytes: int | None
    off_peak_bytes: int | None
    calls: dict[str, int]  # in the first start
    notes: list[str]


def compare_program(
    program: UserProgram, pace: Pace, starts: int, progress: Callable[[str], None]
) -> ProgramComparison:
    """`starts` is how many follow the first, each way. The program's output goes to standard error. Raises
    KeyboardInterrupt if a signal ended it."""
    schedule = pace.switching()
    progress(f"starting the program, which is ended after {schedule.steps} steps")
    # With --no-wait, the plans may still be on their way when the warm-up ends.
    waits = program.options.get("wait", True)
    with started(program, Orders(schedule=schedule), stdout=STANDARD_ERROR) as running:
        first, held = wait_for_reports(running)
        if held and (_calls(first)["served"] or not waits) and not _obstacle(first):
            running.resume()
            first, held = wait_for_reports(running)
    further: dict[bool, list[Start]] = {True: [], False: []}
    for number, on in enumerate(in_turn(starts if _calls(first)["served"] else 0), 2):
        progress(f"start {number} of {2 * starts + 1}, {'with' if on else 'without'} pretune")
        schedule = pace.one_way(on, None if held else min(report.steps for report in first))
        with started(program, Orders(schedule=schedule), stdout=STANDARD_ERROR) as running:
            reports, was_held = wait_for_reports(running, on=on)
            if was_held and not _switched_step(first):
                running.resume()
                reports, _ = wait_for_reports(running, on=on)
        further[on].append(reports)
    return summarize(first, further[True], further[False])


def wait_for_reports(running: RunningProgram, *, on: bool = True, needs_steps: bool = True) -> tuple[Start, bool]:
    """Wait until the program is held or has ended. Returns what its processes have found, and whether it is held."""
    held = running.wait()
    if running.interrupted_by:
        raise KeyboardInterrupt
    if running.status:
        raise PretuneError(f"the program failed with status {running.status} {'with' if on else 'without'} pretune")
    if not running.was_hooked:
        raise PretuneError(NOT_HOOKED)
    paths = sorted(running.folder.glob(f"*{REPORT}"))
    reports = [msgspec.json.decode(path.read_bytes(), type=StepReport) for path in paths]
    if not (reports := [report for report in reports if report.warmed_up] or reports):
        if not needs_steps:
            return [StepReport()], held
        raise PretuneError(
            "found no steps: the program stepped no torch.optim optimizer, and called no nn.Module or compiled "
            "function twice. Call pretune.torch.step() at the end of each"
        )
    if len(markers := {report.marker for report in reports}) > 1 and not all(report.is_rank for report in reports):
        raise PretuneError(f"its processes take different steps ({'; '.join(sorted(markers))}): compare one at a time")
    return reports, held


def summarize(first: Start, on_starts: Sequence[Start] = (), off_starts: Sequence[Start] = ()) -> ProgramComparison:
    """`first` is the start that was to be switched. The others ran one way."""

    def across_starts(time_ms: Callable[[StepReport], float]) -> Difference | None:
        on, off = ([max(map(time_ms, start)) for start in starts] for starts in (on_starts, off_starts))
        return difference(on, off, paired=False)

    switched = _switched_step(first)
    turns = _turns(first) if switched else [turn for start in (*on_starts, *off_starts) for turn in _turns(start)]
    step = switched or _step(turns, paired=False)
    on_peak, off_peak = (max((turn.peak_bytes for turn in turns if turn.on == on), default=0) for on in (True, False))
    return ProgramComparison(
        first[0].marker,
        len(first),
        bool(switched),
        step,
        across_starts(lambda report: report.first_step_ms),
        across_starts(lambda report: report.start_up_ms),
        on_peak or None,
        off_peak or None,
        _calls(first),
        _notes(first, step, started_again=bool(on_starts)),
    )


def _notes(first: Start, step: Difference | None, *, started_again: bool) -> list[str]:
    calls, steps = _calls(first), min(report.steps for report in first)
    if not calls["served"]:
        remedy = "record and tune the program first" if calls["missed"] else "no plan beats PyTorch"
        return [f"No call was served in {steps} steps: {remedy if any(calls.values()) else 'none ran on this device'}."]
    later = next((report.later_marker for report in first if report.later_marker), None)
    notes = [f"After {steps} steps {later} took over. A longer --warmup times that."] if later else []
    if _switched_step(first):
        return notes if started_again else [*notes, f"{_MORE_STARTS} its first step."]
    obstacle = why_untimed(first)
    if step:
        return [*notes, f"Steps were timed in separate starts, which is noisier, since {obstacle}."]
    remedy = "" if started_again else f" {_MORE_STARTS} it each way."
    return [*notes, f"No step was timed, since {obstacle}.{remedy}"]


def why_untimed(start: Start) -> str:
    steps = min(report.steps for report in start)
    return _obstacle(start) or (f"only {steps} steps were seen" if steps else "the program has no steps")


def _calls(start: Start) -> dict[str, int]:
    return {kind: sum(report.calls.get(kind, 0) for report in start) for kind in ("served", "passed", "missed")}


def _obstacle(start: Start) -> str | None:
    """Why one start cannot be timed both ways."""
    return next((report.cannot_switch for report in start if report.cannot_switch), None)


def _switched_step(start: Start) -> Difference | None:
    return None if _obstacle(start) else _step(_turns(start), paired=True)


def _step(turns: Sequence[TimedTurn], *, paired: bool) -> Difference | None:
    on_ms, off_ms = ([turn.step_ms for turn in turns if turn.on == on] for on in (True, False))
    return difference(on_ms, off_ms, paired=paired)


def _turns(start: Start) -> list[TimedTurn]:
    """Of all its processes: the mean time, and the greatest peak."""
    return [
        TimedTurn(turns[0].on, fmean(turn.step_ms for turn in turns), max(turn.peak_bytes for turn in turns))
        for turns in zip(*(report.turns for report in start), strict=False)
    ]
