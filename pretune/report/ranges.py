"""A family's ranges, in the terms that reports and `explain` show."""

from collections.abc import Sequence
from math import prod

import msgspec
from msgspec.structs import replace

from pretune.schema.box import Box
from pretune.schema.family import Family, Span
from pretune.schema.plan import describe_plan, plan_id
from pretune.schema.problem import problem_key
from pretune.schema.ranges import FamilyRanges, RangedRecord, distance
from pretune.schema.record import Range, Ranked, Record
from pretune.schema.serving import serving


class SizeResult(msgspec.Struct):
    sizes: str
    work: int  # the product of the sizes that vary
    baseline_us: float
    served_us: float


class RangeResult(msgspec.Struct):
    sizes: str
    family_key: str
    varying: list[str]
    plan_id: str | None  # what a runtime with default options serves most often; None if only the baseline runs
    plan: str
    speedup: float
    samples: list[SizeResult]


def range_results(family: Record, box: Box) -> list[RangeResult]:
    """The family's ranges that overlap the box, the smallest first."""
    ranges, by_range = FamilyRanges(family), dict[int, list[RangedRecord]]()
    for record, _ in ranges.points(box):
        by_range.setdefault(id(record.held), []).append(record)
    parts = sorted(by_range.values(), key=lambda records: prod(records[0].held.low))
    return [_range_result(ranges.family, records, box) for records in parts]


def range_of(found: RangedRecord) -> RangeResult:
    """The range that serves one problem."""
    ranges, held = FamilyRanges(found.family), found.held
    records = [ranges.record_at(held, sample.sizes, ranges.family.at(sample.sizes)) for sample in held.samples]
    return _range_result(ranges.family, records, held.box)


def averaged_record(family: Record, span: Span) -> RangedRecord | None:
    """A span as if it were one problem: the baseline of the size in its middle, and the plans of all its ranges, each
    with its mean share of the baseline's time. None if all its sizes are too large to tune."""
    ranges = FamilyRanges(family)
    points = [record for record, _ in ranges.points(span.box)]
    if not points:
        return None
    nearest = min(points, key=lambda record: distance(record.problem.sizes(span.places), span.box.middle))
    middle = ranges.record_for(span.typical) or nearest
    uses: dict[str, list[tuple[Ranked, Record]]] = {}
    for record in points:
        for ranked in record.plans:
            uses.setdefault(plan_id(ranked.plan), []).append((ranked, record))

    def mean(timed: list[tuple[Ranked, Record]]) -> Ranked:
        return replace(
            timed[0][0],
            time_us=middle.heuristic_us * sum(ours.time_us / at.heuristic_us for ours, at in timed) / len(timed),
            flushed_us=middle.heuristic_us * sum(ours.flushed_us / at.heuristic_us for ours, at in timed) / len(timed),
            workspace_bytes=max(ours.workspace_bytes for ours, _ in timed),
        )

    return replace(middle, plans=tuple(map(mean, sorted(uses.values(), key=len, reverse=True))))


def _range_result(family: Family, records: Sequence[RangedRecord], box: Box) -> RangeResult:
    held, served = records[0].held, [serving(record) for record in records]
    plans = [each.plan.plan for each in served if each.plan]
    plan, axes = max(plans, key=plans.count, default=None), box.varying or range(len(box.low))
    rest = f" (the baseline at {left} of {len(served)} sizes)" if (left := len(served) - len(plans)) else ""
    samples = []
    for record, each in zip(records, served, strict=True):
        sizes = record.problem.sizes(family.places)
        work = prod(sizes[axis] for axis in axes)
        samples.append(
            SizeResult(_describe_sizes(family, Box(sizes, sizes), axes), work, each.baseline.time_us, each.time_us)
        )
    return RangeResult(
        _describe_sizes(family, held.box.within(box), axes) + _describe_multiples(family, held),
        problem_key(records[0].family.problem),
        [_axis_name(family, axis) for axis in axes],
        plan_id(plan) if plan else None,
        describe_plan(plan, brief=True) + rest if plan else "the baseline",
        sum(each.baseline.time_us for each in served) / sum(each.time_us for each in served),
        sorted(samples, key=lambda sample: sample.work),
    )


def _axis_name(family: Family, axis: int) -> str:
    name, index = family.places[axis]
    return name if index is None else f"{name}[{index}]"


def _describe_sizes(family: Family, box: Box, axes: Sequence[int]) -> str:
    """Such as m=8~64."""
    ends = ([corner[axis] * family.of.unit(family.places[axis]) for corner in box] for axis in axes)
    pairs = zip(axes, ends, strict=True)
    return " ".join(f"{_axis_name(family, axis)}={'~'.join(map(str, dict.fromkeys(pair)))}" for axis, pair in pairs)


def _describe_multiples(family: Family, held: Range) -> str:
    return "".join(f", {_axis_name(family, axis)} a multiple of {n}" for axis, n in enumerate(held.multiples) if n > 1)
