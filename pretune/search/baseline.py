"""Time what a program runs without pretune, in the same final as the plans."""

from collections.abc import Callable
from contextlib import ExitStack
from statistics import median

import msgspec

from pretune.ops import planner
from pretune.schema.record import Baseline, Policy
from pretune.search.screen import Candidate, Outsider, Screen
from pretune.search.selection import Rounds
from pretune.search.verify import Verifier


class BaselineRunner(msgspec.Struct):
    candidate: Candidate
    pytorch: str | None  # its version, or None for the library's heuristic
    memory_bytes: int
    launch_into_arena: Callable[[], None]
    first_call_us: float = 0.0
    wrong: bool = False
    no_call_in: str = ""  # the PyTorch that is here, if the library stands in for it

    def check(self, screen: Screen, verifier: Verifier) -> None:
        with screen.attempt(self.candidate.plan):
            self.wrong = not verifier.is_roughly_right(self.launch_into_arena)

    def measured(self, rounds: Rounds, best: Rounds, compiled: bool) -> Baseline:
        leads = [theirs - ours for theirs, ours in zip(rounds.warm_us, best.warm_us, strict=True)]
        return Baseline(
            "pytorch" if self.pytorch else "library",
            self.pytorch or "",
            round(median(rounds.warm_us), 3),
            round(median(rounds.flushed_us), 3),
            self.memory_bytes,
            noise_us=round(median(abs(lead - median(leads)) for lead in leads), 3),
            compiled=compiled,
            wrong=self.wrong,
            build_us=round(self.first_call_us) if compiled else 0,
            no_call_in=self.no_call_in,
        )


def pytorch_runner(screen: Screen, stack: ExitStack) -> BaselineRunner | None:
    """The fastest way in which PyTorch makes the call, if it is here and has one. It lasts as long as the stack."""
    version = screen.arena.profiler.pytorch
    if version is None:
        return None
    from pretune.search.measure.pytorch_call import pytorch_calls

    runners = []
    for way, call in enumerate(stack.enter_context(pytorch_calls(screen.arena, screen.options.family is not None))):
        if candidate := screen.time_outsider(Outsider(f"pytorch {way}"), call):
            with screen.attempt(candidate.plan):
                runner = BaselineRunner(candidate, version, call.memory_bytes(), call.launch_into_arena, call.first_us)
                runners.append(runner)
    return min(runners, key=lambda runner: runner.candidate.time_us, default=None)


def library_runner(screen: Screen, heuristic: Candidate, *, limited: bool) -> BaselineRunner:
    """The library's first heuristic under no workspace limit, which is the search's own unless the user set one."""
    arena, candidate = screen.arena, heuristic
    if limited:
        screen.idle()
        first = next(planner.defaults(arena.profiler.backend, arena.problem, Policy()), None)
        if first and first.executable.workspace_bytes > screen.workspace_limit:
            candidate = screen.time_outsider(Outsider("library"), first.executable) or heuristic
    executable, pytorch = candidate.executable, arena.profiler.pytorch or ""
    return BaselineRunner(
        candidate, None, executable.workspace_bytes, lambda: arena.launcher(executable)(), no_call_in=pytorch
    )
