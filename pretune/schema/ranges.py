"""What a family's record says of one size, and which sizes it leaves out."""

from bisect import bisect
from collections.abc import Callable, Iterator
from itertools import starmap
from math import log, prod
from typing import NamedTuple

from msgspec.structs import replace

from pretune.schema.box import Box
from pretune.schema.family import Span
from pretune.schema.plan import plan_id
from pretune.schema.problem import Problem
from pretune.schema.record import EFFORTS, Effort, Range, Ranked, Record, Sample
from pretune.schema.serving import serving
from pretune.schema.tensor import Shape


class RangedRecord(Record, frozen=True, kw_only=True):
    """A problem's record as a range gives it, estimated from the nearest samples. It is never stored.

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
        between = _Between(sample, sample, 0) if sizes == sample.sizes else _Between.of(held.samples, sizes)
        scale = between.value(lambda each: each.baseline.time_us) / sample.baseline.time_us

        def scaled(*times_us: float) -> dict[str, float]:
            return {name: round(us * scale, 3) for name, us in zip(("time_us", "flushed_us"), times_us, strict=True)}

        def estimated(name: str, ranked: Ranked) -> Ranked:
            timing, need = sample.timings[name], between.value(lambda each: each.timings[name].workspace_bytes)
            return replace(ranked, workspace_bytes=round(need), **scaled(timing.time_us, timing.flushed_us))

        baseline = replace(
            sample.baseline,
            memory_bytes=round(between.value(lambda each: each.baseline.memory_bytes)),
            **scaled(sample.baseline.time_us, sample.baseline.flushed_us),
        )
        return RangedRecord(
            problem=problem,
            target=self.record.target,
            heuristic=self.record.heuristic,
            heuristic_us=baseline.time_us,
            heuristic_flushed_us=baseline.flushed_us,
            plans=tuple(starmap(estimated, self.plans(held).items())),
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

    def holders(self, box: Box) -> Iterator[tuple[Range | None, Box]]:
        """The parts of the box, each with the range that holds it, or None. A range of multiples shares its part."""
        left = [box]
        for held in self.record.ranges:
            yield from ((held, common) for part in left if (common := part.within(held.box)).volume)
            if max(held.multiples) == 1:
                left = [rest for part in left for rest in part.without([held.box])]
        yield from ((None, part) for part in left)

    def gaps(self, box: Box, effort: Effort = "quick", redo: Callable[[Range], bool] = lambda held: False) -> list[Box]:
        """The parts of the box that have not been tuned with this much effort, or whose plans have all been banned."""
        gaps: list[Box] = []
        for held, part in self.holders(box):
            if not held or self._is_banned(held) or EFFORTS.index(held.effort) < EFFORTS.index(effort) or redo(held):
                gaps += part.without(gaps)
        return gaps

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
    box = Box.around(corner for held in record.ranges for corner in held.box)
    return box.volume - sum(gap.volume for gap in FamilyRanges(record).gaps(box))


def problems_of(record: Record) -> list[Problem]:
    """What to submit to have it tuned again. A family's span leaves ranges out where it would pass the size limits."""
    if not isinstance(span := record.problem, Span):
        return [span]
    return [span, *(span.family.over(held.box) for held in record.ranges if held.box.without([span.box]))]


def distance(sizes: Shape, others: Shape) -> float:
    return sum(abs(log(size / other)) for size, other in zip(sizes, others, strict=True))


class _Between(NamedTuple):
    """A size's place on the line between the samples that have the next less and the next more work."""

    less: Sample
    more: Sample
    share: float

    @classmethod
    def of(cls, samples: tuple[Sample, ...], sizes: Shape) -> "_Between":
        ordered = sorted(samples, key=_work)
        after = bisect(ordered, work := prod(sizes), key=_work)
        less, more = ordered[max(after - 1, 0)], ordered[min(after, len(ordered) - 1)]
        return cls(less, more, 0 if less is more else (work - _work(less)) / (_work(more) - _work(less)))

    def value(self, measure: Callable[[Sample], float]) -> float:
        return measure(self.less) + self.share * (measure(self.more) - measure(self.less))


def _work(sample: Sample) -> int:
    return prod(sample.sizes)
