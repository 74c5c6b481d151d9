"""The order in which to try knob values, so that a search cut short has tried the likeliest."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from typing import TypeVar

T = TypeVar("T")

_MOST_VALUES = 48


def nearest_first(values: Sequence[int], current: int) -> list[int]:
    """The other values. A long range is a count, such as of splits, and is thinned out geometrically."""
    if len(values) > _MOST_VALUES:
        places = {*range(8), *(round(1.25**step) for step in range(100))}
        values = [values[place] for place in sorted(places) if place < len(values)]
    return sorted((value for value in values if value != current), key=lambda value: abs(value - current))[
        :_MOST_VALUES
    ]


def in_turn(lists: Iterable[Iterable[T]]) -> Iterator[T]:
    """The first of each, then the second of each, and so on."""
    return (item for item in chain.from_iterable(zip_longest(*lists)) if item is not None)
