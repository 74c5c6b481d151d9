"""What tuning a problem is likely to take and to save, before anything has been measured of it."""

from collections import defaultdict
from collections.abc import Iterable
from math import sqrt
from statistics import fmean
from typing import NamedTuple

from pretune.cache.reading import Miss, PlanReader
from pretune.schema.dtypes import FLOATS
from pretune.schema.problem import Problem, moved_bytes
from pretune.schema.record import Effort, Record
from pretune.schema.serving import serving
from pretune.schema.target import CPU, Ceilings

# An H200's figures, for a target that has none of its own yet.
_ROOFLINE = Ceilings(4200, {"f16": 800, "bf16": 800, "tf32": 400, "e4m3": 1500, "e5m2": 1500, "f32": 50, "f64": 60})
_SEARCH_S: dict[Effort, float] = {"quick": 0.5, "standard": 1.9, "exhaustive": 60}
_BASELINE_RUNS = 75  # a slow problem's search takes as long as this many calls
_CPU_SHARE = 0.1  # of those times, on the cpu target
_CPU_ROOFLINE = Ceilings(10, dict.fromkeys(FLOATS, 0.02))
_LAUNCH_GAIN_US = 0.5  # what a better plan saves a call that is too short for the roofline to matter
_RECORDS_SAMPLED = 200


class Estimate(NamedTuple):
    problem: Problem
    calls: float
    tuning_s: float  # of GPU time
    saving_us: float  # over all its calls: a guess, good for ranking and not for quoting

    @property
    def worth(self) -> float:
        return self.saving_us / self.tuning_s


class Estimator:
    """For one target. `history` is records that were tuned on it, whose times correct the built-in ones."""

    def __init__(self, target_id: str, ceilings: Ceilings | None = None, history: Iterable[Record] = ()) -> None:
        # The cpu target stands in for a GPU: its own roofline gives its times, and a GPU's its order.
        self._cpu = (ceilings or _CPU_ROOFLINE) if target_id == CPU.id else None
        self._ceilings = ceilings if ceilings and not self._cpu else _ROOFLINE
        ratios: defaultdict[tuple[Effort, str | None], list[float]] = defaultdict(list)
        for record in history:
            problem, effort = record.problem, record.evidence.effort
            if record.evidence.seconds and not record.ranges:  # a family's are those of its latest sizes only
                ratio = record.evidence.seconds / self._built_in_s(problem, effort)
                ratios[effort, problem.op].append(ratio)
                ratios[effort, None].append(ratio)
        self._pace = {kind: fmean(seen) for kind, seen in ratios.items()}

    @classmethod
    def of(cls, plans: PlanReader, target_id: str) -> "Estimator":
        ceilings = next((known.info.ceilings for known in plans.targets() if known.id == target_id), None)
        return cls(target_id, ceilings, plans.sample(target_id, _RECORDS_SAMPLED))

    def estimate(self, problem: Problem, calls: float, effort: Effort, stored: Record | Miss) -> Estimate:
        """Of a search at this effort, given what is stored."""
        floor_us = _floor_us(self._ceilings, problem)
        distance_us = _likely_us(self._ceilings, problem) - floor_us
        if isinstance(stored, Record) and not stored.ranges:
            # a measured distance may be out of any plan's reach, so it is half the say
            distance_us = sqrt(distance_us * max(serving(stored).time_us - floor_us, 0))
        pace = self._pace.get((effort, problem.op)) or self._pace.get((effort, None), 1)
        tuning_s = float(f"{pace * self._built_in_s(problem, effort):.2g}")  # so that like problems keep their order
        return Estimate(problem, calls, tuning_s, calls * max(distance_us, _LAUNCH_GAIN_US))

    def likely_and_least_us(self, problem: Problem) -> tuple[float, float]:
        """A guess at one call's time without pretune, and its roofline."""
        ceilings = self._cpu or self._ceilings
        return _likely_us(ceilings, problem), _floor_us(ceilings, problem)

    def _built_in_s(self, problem: Problem, effort: Effort) -> float:
        if self._cpu:
            return _CPU_SHARE * _SEARCH_S[effort] + _BASELINE_RUNS * _floor_us(self._cpu, problem) / 1e6
        return (
            _SEARCH_S[effort] * problem.difficulty.search + _BASELINE_RUNS * _likely_us(self._ceilings, problem) / 1e6
        )


def _likely_us(ceilings: Ceilings, problem: Problem) -> float:
    arithmetic, traffic, _ = problem.difficulty
    return ceilings.floor_us(problem.dtype, problem.flops * arithmetic, moved_bytes(problem) * traffic)


def _floor_us(ceilings: Ceilings, problem: Problem) -> float:
    return ceilings.floor_us(problem.dtype, problem.flops, moved_bytes(problem))
