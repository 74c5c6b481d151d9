"""What a family's record says of one size, and which sizes it leaves out."""

from bisect import bisect
from math import log, prod

from msgspec.structs import replace

from pretune.schema.box import Box
from pretune.schema.family import Span
from pretune.schema.plan import plan_id
from pretune.schema.problem import Problem
from pretune.schema.record import EFFORTS, Effort, Range, Ranked, Record, Sample
from pretune.schema.serving import serving
from pretune.schema.tensor import Shape


class RangedRecord(Record, frozen=True, kw_only=True):
    """A problem's record as a range gives it, with times estimated from the nearest samples. It is never stored.

    Its plans have yet to be moved to the problem, and there are none where the baseline runs.
    """

    family: Record
    held: Range

    def __post_init__(self) -> None:
        pass


class FamilyRanges:
    def __init__(self, record: Record) -> None:
        assert isinstance(record.problem, Span)
        self.record, self.family = record, record.problem.family
        self._plans = {plan_id(ranked.plan): ranked for ranked in record.plans}

    def record_for(self, problem: Problem) -> RangedRecord | None:
        sizes = None if isinstance(problem, Span) else self.family.sizes_of(problem)
        held = sizes and next((each for each in self.record.ranges if each.holds(sizes)), None)
        return self.record_at(held, sizes, problem) if sizes and held and self.is_of_use(held) else None

    def record_at(self, held: Range, sizes: Shape, problem: Problem) -> RangedRecord:
        sample = min(held.samples, key=lambda sample: distance(sample.sizes, sizes))
        scale = _baseline_us(held.samples, sizes) / sample.baseline.time_us if sizes != sample.sizes else 1.0

        def scaled(*times_us: float) -> dict[str, float]:
            return {name: round(us * scale, 3) for name, us in zip(("time_us", "flushed_us"), times_us, strict=True)}

        baseline = replace(sample.baseline, **scaled(sample.baseline.time_us, sample.baseline.flushed_us))
        timed = ((ranked, sample.timings[name]) for name, ranked in self.plans(held).items())
        return RangedRecord(
            problem=problem,
            target=self.record.target,
            heuristic=self.record.heuristic,
            heuristic_us=baseline.time_us,
            heuristic_flushed_us=baseline.flushed_us,
            plans=tuple(
                replace(ranked, workspace_bytes=timing.workspace_bytes, **scaled(timing.time_us, timing.flushed_us))
                for ranked, timing in timed
            ),
            evidence=replace(self.record.evidence, effort=held.effort),
            baseline=baseline,
            family=self.record,
            held=held,
        )

    def points(self, box: Box) -> list[tuple[RangedRecord, float]]:
        """The samples of the ranges that reach into the box, each with the number of its sizes that it stands for."""
        found = []
        for place, held in enumerate(self.record.ranges):
            over = (each.box for each in self.record.ranges[:place] if max(each.multiples) == 1)
            sizes = sum(part.volume for part in held.box.within(box).without(over)) / prod(held.multiples)
            if sizes and self.is_of_use(held):
                inside = [sample.sizes for sample in held.samples if box.holds(sample.sizes)]
                chosen = inside or [held.box.within(box).middle]
                found += [(self.record_at(held, at, self.family.at(at)), sizes / len(chosen)) for at in chosen]
        return found

    def speedup(self, box: Box) -> float:
        """Of the time that one call at each size takes, with what a runtime with default options serves."""
        served = [(serving(record), sizes) for record, sizes in self.points(box)]
        total_us = sum(each.time_us * sizes for each, sizes in served)
        return sum(each.baseline.time_us * sizes for each, sizes in served) / total_us if served else 1.0

    def plans(self, held: Range) -> dict[str, Ranked]:
        return {name: self._plans[name] for name in held.plans if name in self._plans}

    def is_of_use(self, held: Range) -> bool:
        return bool(held.samples) and not self._is_banned(held)

    def gaps(self, box: Box, effort: Effort = "quick") -> list[Box]:
        """The parts of the box that have not been tuned with this much effort, or whose plans have all been banned."""
        left, gaps = [box], list[Box]()
        for held in self.record.ranges:
            lacking = self._is_banned(held) or EFFORTS.index(held.effort) < EFFORTS.index(effort)
            if lacking:
                gaps += [common for part in left if (common := part.within(held.box)).volume]
            if lacking or max(held.multiples) == 1:  # a range of multiples has one for the other sizes after it
                left = [rest for part in left for rest in part.without([held.box])]
        return gaps + left

    def _is_banned(self, held: Range) -> bool:
        return bool(held.plans) and not self._plans.keys() & held.plans


def served_speedup(record: Record) -> float:
    return (
        FamilyRanges(record).speedup(record.problem.box)
        if isinstance(record.problem, Span)
        else serving(record).speedup
    )


def covered_sizes(record: Record) -> int:
    if not isinstance(record.problem, Span):
        return 1
    return record.problem.box.volume - sum(gap.volume for gap in FamilyRanges(record).gaps(record.problem.box))


def distance(sizes: Shape, others: Shape) -> float:
    return sum(abs(log(size / other)) for size, other in zip(sizes, others, strict=True))


def _baseline_us(samples: tuple[Sample, ...], sizes: Shape) -> float:
    """On the line between the samples that have the next less and the next more work."""
    points = sorted((prod(sample.sizes), sample.baseline.time_us) for sample in samples)
    after = bisect(points, (work := prod(sizes), 0.0))
    (less, less_us), (more, more_us) = points[max(after - 1, 0)], points[min(after, len(points) - 1)]
    return less_us if less == more else less_us + (more_us - less_us) * (work - less) / (more - less)
