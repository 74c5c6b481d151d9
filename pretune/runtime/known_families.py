"""The families whose records a runtime has read, so that a new size in a range needs no lookup."""

import time
from collections.abc import Callable, Collection, Iterable

from pretune.schema.bounded import Recent
from pretune.schema.family import MOST_FAMILIES, Family, Span, families
from pretune.schema.problem import Problem, problem_key
from pretune.schema.ranges import FamilyRanges, RangedRecord
from pretune.schema.record import Record

MOST_LISTED = 10_000  # exact records. Where a target has more, each new size is looked up
_LISTING_KEEPS_S = 10.0
_MOST_DOUBTED = 65536


class KnownFamilies:
    """An exact record comes before a range, so it also keeps a list of the keys that the cache has."""

    def __init__(self) -> None:
        self._ranges = Recent[Family, tuple[int, FamilyRanges]](MOST_FAMILIES)  # each with a hash of its bytes
        self._doubted = Recent[Problem, bool](_MOST_DOUBTED)
        self._listed: Collection[str] | None = None
        self._listed_at = -_LISTING_KEEPS_S

    def __bool__(self) -> bool:
        return bool(self._ranges)

    def without_asking(self, problem: Problem) -> RangedRecord | None:
        listed = self._listed
        found = None if listed is None or self._doubted.get(problem) else self.record_for(problem)
        return found if found and listed is not None and problem_key(problem) not in listed else None

    def record_for(self, problem: Problem) -> RangedRecord | None:
        known = () if isinstance(problem, Span) or not self else map(self._ranges.get, families(problem))
        return next(filter(None, (ranges.record_for(problem) for _, ranges in filter(None, known))), None)

    def is_current(self, family: Family, data: bytes | None) -> bool:
        known = self._ranges.get(family)
        return known[0] == hash(data) if known else data is None

    def replace(self, family: Family, data: bytes | None, record: Record | None) -> None:
        self._ranges.discard(family)
        if record:
            self._ranges.add(family, (hash(data), FamilyRanges(record)))

    def list_keys(self, keys: Callable[[int], Collection[str] | None]) -> None:
        if time.monotonic() > self._listed_at + _LISTING_KEEPS_S:
            self._listed_at, self._listed = time.monotonic(), None
            self._listed = keys(MOST_LISTED)

    def doubt(self, problems: Iterable[Problem]) -> None:
        """These are looked up whenever they come."""
        for problem in problems:
            self._doubted.add(problem, True)
