"""Ranges in place of many sizes: one span for each family, and spans for the sizes that a program was seen to vary."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from math import ceil, prod
from statistics import median

from pretune.schema.box import Box
from pretune.schema.errors import ProblemError
from pretune.schema.family import Family, Span, families
from pretune.schema.problem import Problem
from pretune.schema.tensor import Shape
from pretune.workloads.workload import Item, Workload

SEVERAL = 3
ROOM = 1.25
_LEVELS_APART = 3
_MOST_CALLS, _MANY_CALLS, _TIMES_THE_MEDIAN = 0.5, 0.05, 4


def one_span_each(items: Iterable[Item]) -> list[Item]:
    """A family has one job and one record, so its spans become the least one that holds them all. They stay apart
    if that would pass the limits of size."""
    alike: defaultdict[Family | Problem, list[Item]] = defaultdict(list)
    for item in items:
        alike[item.problem.family if isinstance(item.problem, Span) else item.problem].append(item)

    def as_one(family: Family | Problem, same: list[Item]) -> list[Item]:
        if len(same) == 1 or not isinstance(family, Family):
            return same[:1]
        corners = (corner for item in same if isinstance(item.problem, Span) for corner in item.problem.box)
        with suppress(ProblemError):
            return [summed(family.over(Box.around(corners)), same)]
        return same

    return [item for each in alike.items() for item in as_one(*each)]


def summed(problem: Problem, items: Sequence[Item]) -> Item:
    per_steps = [item.per_step for item in items if item.per_step is not None]
    name = next((item.name for item in items if item.name), "")
    count = sum(item.count for item in items)
    return Item(problem, name, count, sum(per_steps) if len(per_steps) == len(items) else None)


def to_tune(workload: Workload) -> Workload:
    """With ranges for the sizes that its recordings vary."""
    ranged = with_ranges(workload.items, workload.recorded)
    return replace(workload, items=ranged, recorded=frozenset())


def with_ranges(items: Sequence[Item], seen: Collection[Problem]) -> list[Item]:
    """Where a family was seen at several sizes, its span stands in their place. Those with many calls stay too."""
    members: defaultdict[Family, dict[Shape, Item]] = defaultdict(dict)
    for item in items:
        if item.problem in seen and not isinstance(item.problem, Span):
            family = next(families(item.problem), None)
            if family and (sizes := family.sizes_of(item.problem)):
                members[family][sizes] = item
    stands_for: dict[Problem, Item] = {}
    for family, by_size in members.items():
        found = list(by_size.values())
        if len(found) >= SEVERAL and not _come_in_every_step(by_size):
            counts = [item.count for item in found]
            many = min(_MOST_CALLS * sum(counts), max(_MANY_CALLS * sum(counts), _TIMES_THE_MEDIAN * median(counts)))
            light = [item for item in found if item.count < many]
            with suppress(ProblemError):  # its corner is past the limits of size
                span = summed(_with_room(family, Box.around(by_size)), light)
                stands_for |= dict.fromkeys((item.problem for item in light), span)
    return one_span_each({id(each): each for each in (stands_for.get(item.problem, item) for item in items)}.values())


def _come_in_every_step(by_size: dict[Shape, Item]) -> bool:
    """As do a network's levels of resolution, which are no sign that other sizes will come. In a recording of few
    steps, whole numbers of calls to a step could be chance, so the sizes must also lie as far apart as levels do."""
    items, volumes = by_size.values(), sorted(map(prod, by_size))
    if not all(item.per_step and item.per_step % 1 == 0 for item in items):
        return False
    are_levels = all(larger >= _LEVELS_APART * smaller for smaller, larger in pairwise(volumes))
    return are_levels or all(item.count > len(items) * (item.per_step or 0) for item in items)


def _with_room(family: Family, box: Box) -> Span:
    low = tuple(max(1, int(size / ROOM)) if axis in box.varying else size for axis, size in enumerate(box.low))
    high = tuple(ceil(size * ROOM) if axis in box.varying else size for axis, size in enumerate(box.high))
    for wider in (Box(low, high), Box(box.low, high), Box(low, box.high)):
        with suppress(ProblemError):  # smaller than its filter, say
            return family.over(wider)
    return family.over(box)
