"""Tune the sizes of a span, and verify a record's ranges again."""

import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from pretune import __version__
from pretune.backends.profiler import Profiler
from pretune.ops import planner, rewrites
from pretune.ops.moving import moved
from pretune.schema.box import Box
from pretune.schema.errors import PlanError
from pretune.schema.family import Span
from pretune.schema.merging import code_of, span_around, with_code
from pretune.schema.plan import Plan, plan_id
from pretune.schema.problem import Problem, describe_problem
from pretune.schema.ranges import FamilyRanges, distance
from pretune.schema.record import Effort, Evidence, Range, Record, Tuned
from pretune.schema.tensor import Shape
from pretune.search.contract import SearchOptions, Step, Untunable, Watch
from pretune.search.ranges.parting import part
from pretune.search.ranges.regions import Region, joined
from pretune.search.ranges.sampling import Sampler
from pretune.search.ranges.sizes import Cell, cells, searched_size


class RangeEffort(NamedTuple):
    widest: float  # a search serves sizes whose work differs by up to this factor
    most_searches: int
    seconds: float  # of further samples, for each search


RANGE_EFFORTS: dict[Effort, RangeEffort] = {
    "quick": RangeEffort(16, 4, 1.0),
    "standard": RangeEffort(4, 8, 1.5),
    "exhaustive": RangeEffort(3, 12, 20.0),
}
_NEIGHBOURS = 3  # the searches whose winners are timed in a cell
_VERIFIED_BETWEEN, _TURNS = 2, 3
_KINDS_OF_SIZE = 192
_COMPILING_S = 300.0


def tune_span(span: Span, profiler: Profiler, options: SearchOptions, watch: Watch) -> Tuned:
    """The record has only the new ranges. Raises Untunable, DeviceBusy or DeviceLost."""
    started = time.monotonic()
    profiler.require_quiet()
    sampler, (widest, most, seconds) = Sampler(span, profiler, options, watch), RANGE_EFFORTS[options.effort]
    gaps = list(options.gaps) or [span.box]
    boxes = gaps if len(gaps) <= most else [Box.around(corner for gap in gaps for corner in gap)]
    first = [cell for box in boxes for cell in cells(span.family, box, widest, most // len(boxes))]
    regions = _settled(sampler, list(_searched(sampler, first)), seconds * len(first) * profiler.time_scale)
    timed = [sample for region in regions for sample in region.samples]
    if not timed:
        raise Untunable("none of its sizes could be timed")
    ranges = [_range(region, options.effort) for region in regions]
    watch(Step(None, _COMPILING_S))
    code = {**planner.machine_code(sampler.profiler.backend, _uses(sampler, regions)), **sampler.code}
    plans = {name: sampler.plans[name] for held in ranges for name in held.plans}
    middle = min(timed, key=lambda sample: distance(sample.sizes, span.box.middle)).baseline
    record = Record(
        problem=span_around(ranges, span),
        target=profiler.backend.target.id,
        heuristic=sampler.heuristics[len(sampler.heuristics) // 2],
        heuristic_us=middle.time_us,
        heuristic_flushed_us=middle.flushed_us,
        plans=tuple(replace(ranked, attachment=None) for ranked in plans.values()),
        evidence=Evidence(
            effort=options.effort,
            tried=sampler.tried,
            rejected=dict(sampler.rejected),
            seconds=round(time.monotonic() - started, 3),
            workspace_limit=sampler.workspace_limit,
            driver=profiler.backend.driver,
            tuner=__version__,
            tuned_at=int(time.time()),
            memory_bytes=profiler.backend.memory_bytes,
        ),
        baseline=middle,
        ranges=tuple(ranges),
    )
    return with_code(Tuned(record), code)


def recheck_ranges(
    tuned: Tuned, profiler: Profiler, watch: Watch, barred: Mapping[str, str] | None = None
) -> dict[str, str | None]:
    """Verify each range's plans at sizes that are drawn afresh. For each plan id: why it fails, or None."""
    record, failures = tuned.record, dict[str, str | None](barred or {})
    assert isinstance(record.problem, Span)
    options = SearchOptions(workspace_limit=record.evidence.workspace_limit, barred=dict(barred or {}))
    sampler, ranges, code = Sampler(record.problem, profiler, options, watch), FamilyRanges(record), code_of(tuned)
    for held in record.ranges:
        cell = Cell(held.box, held.multiples)
        for sizes in islice([*islice(cell.between(random.Random()), 3), *cell.ends()], 3 if held.plans else 0):
            plans = {name: ranked for name, ranked in ranges.plans(held).items() if not failures.get(name)}
            for name, verdict in sampler.verify(sizes, plans, code).items():
                if not isinstance(verdict, str):
                    as_said = (
                        verdict.repeatable >= plans[name].deterministic and verdict.capturable >= plans[name].capturable
                    )
                    verdict = "" if as_said else "no longer deterministic or capturable, as its record says it is"
                failures[name] = f"for {describe_problem(sampler.family.at(sizes))}: {verdict}" if verdict else None
    refused = "it was refused at every size that was drawn"
    return {name: failures.get(name, refused) for name in (plan_id(ranked.plan) for ranked in record.plans)}


def _searched(sampler: Sampler, first: Sequence[Cell]) -> Iterator[Region]:
    winners, failure = {}, Untunable("it has no size")
    for cell in first:
        try:
            if sizes := searched_size(sampler.family, cell):
                winners[cell] = _winners(sampler, cell, sizes)
        except Untunable as error:
            failure = error
    if not winners:
        raise failure
    for cell in first:
        nearest = sorted(winners, key=lambda it: (it.aligned != cell.aligned, distance(it.box.middle, cell.box.middle)))
        yield Region(cell, list(dict.fromkeys(name for other in nearest[:_NEIGHBOURS] for name in winners[other])))


def _winners(sampler: Sampler, cell: Cell, sizes: Shape) -> list[str]:
    """Scratch grows with the size, so the greatest may need a search of its own for rewrites that work in parts."""
    names, greatest = sampler.search(sizes, cell.box.high), cell.ends()[-1]
    may_part = greatest != sizes and rewrites.exist_for(sampler.family.at(greatest))
    if names and may_part and sampler.outgrows_limit(names[0], greatest):
        with suppress(Untunable):
            names += [name for name in sampler.search(greatest, greatest) if not sampler.outgrows_limit(name, greatest)]
    return names


def _settled(sampler: Sampler, regions: list[Region], seconds: float) -> list[Region]:
    """Parted, joined and verified. Where a winner turns out wrong, the others get another turn."""
    for turn in range(_TURNS):
        regions = part(regions, sampler.plans, sampler.time, seconds / 4**turn)
        settled = joined(regions, sampler.plans)
        if not (wrong := _verify(sampler, settled)):
            break
        for region in regions:
            region.contenders = [name for name in region.contenders if name not in wrong]
    return settled


def _verify(sampler: Sampler, regions: Sequence[Region]) -> set[str]:
    """At both ends and at odd sizes between. Returns the plans that were wrong at any size, which hold no range."""
    wrong: set[str] = set()
    for region in regions:
        for sizes in (*region.cell.ends(), *islice(region.cell.between(), _VERIFIED_BETWEEN)):
            plans = {name: sampler.plans[name] for name in region.contenders if name not in wrong}
            verdicts = {}
            with suppress(Untunable):
                verdicts = sampler.verify(sizes, plans, None) if plans else {}
            region.contenders = [name for name in plans if name in verdicts]
            for name, verdict in verdicts.items():
                if isinstance(verdict, str):
                    wrong.add(name)
                    sampler.rejected["wrong"] += 1
                else:
                    deterministic = plans[name].deterministic and verdict.repeatable
                    capturable = plans[name].capturable and verdict.capturable
                    sampler.plans[name] = replace(plans[name], deterministic=deterministic, capturable=capturable)
    for region in regions:
        region.contenders = [name for name in region.contenders if name not in wrong]
    return wrong


def _range(region: Region, effort: Effort) -> Range:
    names, (box, multiples, aligned) = tuple(region.contenders), region.cell
    samples = (replace(each, timings={name: each.timings[name] for name in names}) for each in region.samples)
    kept = () if region.too_large else tuple(sorted(samples, key=lambda sample: sample.sizes))
    return Range(*box, multiples if aligned else (1,) * len(multiples), effort, names, kept)


def _uses(sampler: Sampler, regions: Sequence[Region]) -> Iterator[tuple[Problem, Plan]]:
    """What runtimes will build: each range's plans or, where it has none, a `Runtime`'s heuristic."""
    for region in (region for region in regions if not region.too_large):
        plans = [sampler.plans[name].plan for name in region.contenders] or list(dict.fromkeys(sampler.heuristics))
        for sizes in region.cell.variety(_KINDS_OF_SIZE):
            problem = sampler.family.at(sizes)
            for plan in plans:
                with suppress(PlanError):
                    yield problem, moved(plan, problem)
