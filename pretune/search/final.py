"""Time a few candidates against each other, in turn, so that drifting clocks treat them alike."""

from collections.abc import Sequence
from statistics import median

from pretune.schema.plan import Plan
from pretune.search.screen import Candidate, Screen
from pretune.search.selection import Rounds

_RUN_US = 400.0  # long enough to hide the events' own cost
_MOST_REPEATS = 12  # more would outlast the launch queue for plans of many kernels


def race(screen: Screen, runners: Sequence[Candidate], rounds: int, *, flushed: bool) -> dict[Plan, Rounds]:
    """The rounds of those that finish. One that fails to launch is rejected."""
    profiler = screen.arena.profiler
    flushed = flushed and not screen.arena.streams  # those come from memory as it is
    times: dict[Plan, tuple[list[float], list[float]]] = {runner.plan: ([], []) for runner in runners}
    for turn in range(rounds):
        start = turn * 3 % len(runners)  # a plan's time depends a little on which ran before it
        for runner in (*runners[start:], *runners[:start])[:: -1 if turn % 2 else 1]:
            if turn and _is_far_and_dear(runner, runners) and all(taken := times[runner.plan]):
                for state in taken:
                    state.append(state[0])
                continue
            repeats = max(1, min(_MOST_REPEATS, round(_RUN_US / runner.time_us)))
            with screen.attempt(runner.plan, launches=3 * repeats + 3):
                launch = screen.arena.timed_launcher(runner.executable)
                warm = profiler.time_us(launch, 2, repeats)[-1]  # the first run brings the data into L2
                cold = median(profiler.time_us(launch, min(3, repeats), flush=True)) if flushed else warm
                times[runner.plan][0].append(warm)
                times[runner.plan][1].append(cold)
        screen.idle()
        profiler.require_quiet()
    return {plan: Rounds(*taken) for plan, taken in times.items() if len(taken[0]) == rounds}


def rounds_within(runners: Sequence[Candidate], seconds: float, least: int, most: int) -> int:
    round_us = sum(3 * max(runner.time_us, _RUN_US) for runner in runners if not _is_far_and_dear(runner, runners))
    return max(least, min(most, int(seconds * 1e6 / round_us)))


def _is_far_and_dear(runner: Candidate, runners: Sequence[Candidate]) -> bool:
    """So far behind that one round settles it, and slow enough for more rounds to matter."""
    return runner.time_us > max(5e3, 3 * min(other.time_us for other in runners))
