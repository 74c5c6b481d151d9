"""What is done with the calls of one signature, and whether the cache has something better for them than PyTorch."""

from pretune.runtime.executor import Executor
from pretune.schema.conv import Conv
from pretune.schema.problem import Problem
from pretune.schema.record import Record
from pretune.torch.binding import BoundProblem

_LEAST_GAIN = 0.02
_BIAS_BYTES_PER_US = 3e6  # PyTorch's broadcast add takes at least this much longer than the epilogue kernel


class Route:
    def __init__(self, sites: list[BoundProblem], index: int) -> None:
        self.sites, self.index = sites, index
        self.serving = self.pending = False
        self.could_hurry = self.hurried = False  # to be replayed, which is cheaper than to be passed through
        self.calls = self.served = 0  # not locked: a lost count harms nothing
        self._reported = self._windowed = (0, 0)

    @property
    def saved_us(self) -> float:
        return sum(site.saved_us for site in self.sites)

    @property
    def missed(self) -> bool:
        return any(site.missed for site in self.sites)

    @property
    def must_stay(self) -> bool:
        """Handing these calls back would stall the program to compile, or change results that must repeat."""
        return any(site.policy.deterministic or site.saves_compiling for site in self.sites)

    def take_window(self) -> tuple[int, int]:
        """Calls, and those of them served, since this was last asked."""
        before, self._windowed = self._windowed, (self.calls, self.served)
        return self._windowed[0] - before[0], self._windowed[1] - before[1]

    def take_unreported(self) -> tuple[int, int]:
        before, self._reported = self._reported, (self.calls, self.served)
        return self._reported[0] - before[0], self._reported[1] - before[1]

    def resolve(self, executor: Executor, device: str, timeout_s: float | None = None) -> None:
        """Look the problems up, and build their plans if one of them is better than PyTorch's."""
        found = executor.fetch([site.problem for site in self.sites], timeout_s)
        better, no_worse = self.hurried, []
        for site, record in zip(self.sites, found, strict=True):
            site.missed = not isinstance(record, Record) and executor.is_worth_tuning(record)
            if isinstance(record, Record) and (ranked := next(filter(site.policy.admits, record.plans), None)):
                site.saved_us = record.heuristic_us - ranked.time_us + _bias_us(site.problem)
                noise_us = _LEAST_GAIN * record.heuristic_us
                if site.saved_us > -noise_us:
                    no_worse.append(site)
                    site.saves_compiling = record.heuristic_compiled
                    better |= site.saves_compiling or site.saved_us > noise_us
                    self.could_hurry |= ranked.capturable and not site.policy.deterministic
        # Once a call is served, an equal plan for its other gradient is cheaper than a second trip through PyTorch.
        for site in no_worse if better else ():
            if choice := executor.choose_cached(site.problem, site.policy):
                site.serve_with(executor, choice, device, self.index)
        self.serving = any(site.choice for site in self.sites)


def _bias_us(problem: Problem) -> float:
    return problem.operands()[2].nbytes / _BIAS_BYTES_PER_US if isinstance(problem, Conv) and problem.bias else 0.0
