"""What `pretune try` says of its result, and which command it names next."""

from collections.abc import Collection
from typing import Literal

from pretune.jobs.job import Failure
from pretune.programs.comparison import ProgramComparison
from pretune.report.step_time import StepTime
from pretune.report.units import counted


def notes_on(result: ProgramComparison, parts: StepTime, failures: Collection[Failure]) -> list[str]:
    notes, short = [], [each for each in failures if _is_for_memory(each)]
    if _verdict(result) == "slower" and parts.saved_ms:
        notes.append("The plans' kernels are faster, but this step waits for the host, whose work they add to.")
    if short:
        problems = counted(len(short), "problem")
        notes.append(f"The program leaves too little GPU memory for {problems}: {short[0].detail}.")
    if failed := [each for each in failures if each not in short]:
        notes.append(f"{counted(len(failed), 'problem')} could not be tuned, such as for this {failed[0].summary}.")
    return notes


def next_step(
    result: ProgramComparison, parts: StepTime, failures: Collection[Failure]
) -> tuple[str, Literal["tune", "run", "compare", "explain"]]:
    """Its purpose, and the command. More plans do not help a step that those so far have made slower."""
    if any(map(_is_for_memory, failures)):
        return "To tune the rest while the program is not running", "tune"
    if _verdict(result) == "faster":
        return "To run with the plans", "run"
    if parts.not_tuned.problems > len(failures) and _verdict(result) != "slower":
        return "To tune the rest", "tune"
    if parts.made_faster.problems and not result.interleaved:
        return "To time it in 7 more starts", "compare"
    return "Leave pretune off for this program. To see each problem", "explain"


def _verdict(result: ProgramComparison) -> str | None:
    return result.step.verdict if result.step else None


def _is_for_memory(failure: Failure) -> bool:
    return failure.reason == "untunable" and "tuning needs" in failure.detail
