"""Sizes between two corners, on any number of axes."""

from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

from pretune.schema.tensor import Shape


class Box(NamedTuple):
    """Both corners are included."""

    low: Shape
    high: Shape

    @classmethod
    def around(cls, points: Iterable[Shape]) -> "Box":
        axes = list(zip(*points, strict=True))
        return cls(tuple(map(min, axes)), tuple(map(max, axes)))

    @property
    def volume(self) -> int:
        return prod(max(0, high - low + 1) for low, high in zip(*self, strict=True))

    @property
    def varying(self) -> list[int]:
        return [axis for axis, (low, high) in enumerate(zip(*self, strict=True)) if low < high]

    @property
    def middle(self) -> Shape:
        """By the geometric mean."""
        return tuple(round((low * high) ** 0.5) for low, high in zip(*self, strict=True))

    def holds(self, sizes: Shape) -> bool:
        return all(low <= size <= high for low, size, high in zip(self.low, sizes, self.high, strict=True))

    def cut(self, axis: int, last: int) -> tuple["Box", "Box"]:
        """The sizes up to `last` on that axis, and those after."""
        return Box(self.low, with_size(self.high, axis, last)), Box(with_size(self.low, axis, last + 1), self.high)

    def within(self, other: "Box") -> "Box":
        """Its volume is 0 if they share no size."""
        return Box(tuple(map(max, self.low, other.low)), tuple(map(min, self.high, other.high)))

    def without(self, others: Iterable["Box"]) -> list["Box"]:
        left = [self] if self.volume else []
        for other in others:
            left = [part for box in left for part in box._outside(other)]
        return left

    def _outside(self, other: "Box") -> Iterator["Box"]:
        if not self.within(other).volume:
            yield self
            return
        rest = self
        for axis, (low, high) in enumerate(zip(*other, strict=True)):
            if rest.low[axis] < low:
                before, rest = rest.cut(axis, low - 1)
                yield before
            if rest.high[axis] > high:
                rest, after = rest.cut(axis, high)
                yield after


def with_size(sizes: Shape, axis: int, size: int) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])
