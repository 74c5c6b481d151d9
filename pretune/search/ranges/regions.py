"""Which plans hold a cell, by their timings at some of its sizes, and where to part it. Pure functions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import isqrt, log
from statistics import fmean, pstdev

from msgspec.structs import replace

from pretune.schema.box import Box
from pretune.schema.record import ANY_SIZE, Policy, Ranked, Sample
from pretune.schema.serving import is_no_worse, is_worth_serving
from pretune.search.ranges.sizes import Cell

Plans = Mapping[str, Ranked]  # by id, for their traits

LEAST_SAMPLES = 4
_SAMPLES_BY_LEAD = ((0.25, LEAST_SAMPLES), (0.1, 8), (-1.0, 16))  # a narrow lead is easily lost at another size
_WIDE_LEAD, _DEVIATIONS, _MOST_LOSS = 0.1, 2.5, 0.02
_LEAST_GAIN = 0.015
_MOST_CONTENDERS = 8
_POLICIES = (
    Policy(ANY_SIZE),
    Policy(),
    Policy(1 << 30),  # about what a large GPU allows by default
    Policy(32 << 20),
    Policy(None, deterministic=True, capturable=True),
)
_USUAL = _POLICIES[:2]


@dataclass
class Region:
    cell: Cell
    contenders: list[str]  # timed at each new sample
    samples: list[Sample] = field(default_factory=list)
    too_large: bool = False  # one of its sizes could not be timed
    exhausted: bool = False  # it has no other size

    def chosen(self, plans: Plans) -> list[str]:
        """For each policy the plan that saves most, of those that lose nowhere. The fastest comes first."""
        best = (_best(self.samples, self.contenders, plans, policy) for policy in _POLICIES)
        names = [] if self.too_large else dict.fromkeys(filter(None, best))
        return sorted(names, key=lambda name: -fmean(_lead(sample, name) for sample in self.samples))

    def proven(self, plans: Plans) -> list[str]:
        return [name for name in self.chosen(plans) if self.lacking(name) <= 0]

    def lacking(self, name: str) -> int:
        """How many more samples that plan needs."""
        lead = min(_lead(sample, name) for sample in self.samples)
        needed = next(count for least, count in _SAMPLES_BY_LEAD if lead >= least)
        return 0 if self.exhausted else needed - len(self.samples)

    def prune(self, plans: Plans) -> None:
        """Keep those that hold it, or could hold a part of it."""
        parts = [self.samples, *([sample] for sample in self.samples)]
        winners = (_best(part, self.contenders, plans, policy) for part in parts for policy in _POLICIES)
        steady = (name for name in self.contenders if _gain(self.samples, name, plans, _POLICIES[0]))
        self.contenders = list(dict.fromkeys((*filter(None, winners), *steady)))[:_MOST_CONTENDERS]

    def urge_to_part(self, plans: Plans) -> float:
        """What is lost against the best plan at each size, weighed by its width. It is 0 where parting cannot pay."""
        regret = bool(self.samples) if self.too_large else self._regret(self.samples, plans) / max(1, len(self.samples))
        return regret * log(self.cell.ratio) if regret > _LEAST_GAIN else 0.0

    def parts(self, plans: Plans) -> list["Region"]:
        """Parted between the two samples where the winner changes, or else in the middle."""
        cuts = [self.cell.halves(), *([] if self.too_large else self._cuts())]
        parted = [
            [Region(cell, self.contenders, [each for each in self.samples if cell.holds(each.sizes)]) for cell in cells]
            for cells in cuts
        ]
        return min(parted, key=lambda parts: round(sum(self._regret(part.samples, plans) for part in parts), 2))

    def _cuts(self) -> Iterator[list[Cell]]:
        for axis in self.cell.box.varying:
            for less, more in pairwise(sorted({sample.sizes[axis] for sample in self.samples})):
                yield self.cell.cut(axis, isqrt(less * more))

    def _regret(self, samples: list[Sample], plans: Plans) -> float:
        def gain(some: list[Sample], policy: Policy) -> float:
            return len(some) * max((_gain(some, name, plans, policy) for name in self.contenders), default=0.0)

        return fmean(sum(gain([each], policy) for each in samples) - gain(samples, policy) for policy in _USUAL)


def joined(regions: Sequence[Region], plans: Plans) -> list[Region]:
    """With neighbours that have the same plans made one."""
    left: list[Region] = []
    for region in sorted(regions, key=lambda region: (not region.cell.aligned, region.cell.box)):
        for earlier in left:
            box = Box.around((*earlier.cell.box, *region.cell.box))
            adjoin = box.volume == earlier.cell.box.volume + region.cell.box.volume
            alike = earlier.cell[1:] == region.cell[1:] and earlier.too_large == region.too_large
            if adjoin and alike and earlier.contenders == region.proven(plans):
                earlier.cell, earlier.samples = earlier.cell._replace(box=box), earlier.samples + region.samples
                break
        else:
            left.append(Region(region.cell, region.proven(plans), region.samples, region.too_large))
    return left


def _best(samples: list[Sample], names: Sequence[str], plans: Plans, policy: Policy) -> str | None:
    gains = {name: gain for name in names if (gain := _gain(samples, name, plans, policy))}
    return max(gains, key=gains.__getitem__, default=None)


def _gain(samples: list[Sample], name: str, plans: Plans, policy: Policy) -> float:
    """The mean share of the baseline's time that the plan saves. It is 0 if the plan loses at a sample, or its lead
    swings so that it may well lose between two."""
    if not samples or any(name not in sample.timings for sample in samples):
        return 0.0
    saved, leads = 0.0, []
    for sample in samples:
        timing, lead = sample.timings[name], _lead(sample, name)
        ranked = replace(
            plans[name], time_us=timing.time_us, flushed_us=timing.flushed_us, workspace_bytes=timing.workspace_bytes
        )
        if not is_no_worse(ranked, sample.baseline):
            return 0.0
        leads.append(min(lead, _WIDE_LEAD))
        saved += lead * (policy.within(sample.baseline).admits(ranked) and is_worth_serving(ranked, sample.baseline))
    is_steady = min(leads) == _WIDE_LEAD or fmean(leads) - _DEVIATIONS * pstdev(leads) > -_MOST_LOSS
    return saved / len(samples) if is_steady and saved > _LEAST_GAIN * len(samples) else 0.0


def _lead(sample: Sample, name: str) -> float:
    return 1 - sample.timings[name].time_us / sample.baseline.time_us
