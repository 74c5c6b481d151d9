"""Which of a family's sizes to search at, to time and to verify."""

import random
from collections.abc import Iterator
from itertools import count, product
from math import gcd, prod
from operator import mod
from typing import NamedTuple

from pretune.schema.box import Box, with_size
from pretune.schema.dtypes import itemsize
from pretune.schema.family import Family
from pretune.schema.tensor import Operand, Shape, round_up

_VECTOR_BYTES = 16
_ROUND = 64  # programs favour such sizes, and so do the libraries' heuristics
_DRAWS = 400
_LISTED = 256
_NEARBY = 65  # sizes from an odd one on, among which a strided result has an odd width too


class Cell(NamedTuple):
    """The sizes of a box that are multiples of `multiples` on every axis or, unless `aligned`, all the others."""

    box: Box
    multiples: Shape
    aligned: bool = True

    def holds(self, sizes: Shape) -> bool:
        return self.box.holds(sizes) and any(map(mod, sizes, self.multiples)) != self.aligned

    @property
    def ratio(self) -> float:
        return prod(high / low for low, high in zip(*self.box, strict=True))

    def cut(self, axis: int, last: int) -> list["Cell"]:
        return [self._replace(box=box) for box in self.box.cut(axis, last)]

    def halves(self) -> list["Cell"]:
        axis = max(self.box.varying, key=lambda axis: self.box.high[axis] / self.box.low[axis])
        return self.cut(axis, min(self.box.middle[axis], self.box.high[axis] - 1))

    def ends(self) -> list[Shape]:
        """Its least and its greatest sizes. There are none if it is empty."""
        return list(dict.fromkeys(filter(None, map(self._near, self.box))))

    def between(self, rng: random.Random | None = None) -> Iterator[Shape]:
        """Sizes other than the ends: two odd ones and a round one in every five. With no `rng`, always the same."""
        seen, fixed = set(self.ends()), rng is None
        rng = rng or random.Random(str(self.box))
        for turn in range(_DRAWS):
            # The golden ratio spreads any number of draws evenly, and the first is the middle.
            shares = ((0.5 + turn * 0.618**power) % 1 if fixed else rng.random() for power in count(1))
            drawn = (round(low * (high / low) ** share) for low, high, share in zip(*self.box, shares, strict=False))
            wished = [(size | 1, size | 1, size, round_up(size, _ROUND), size)[turn % 5] for size in drawn]
            if (sizes := self._near(tuple(wished))) and sizes not in seen:
                seen.add(sizes)
                yield sizes

    def variety(self, most: int) -> list[Shape]:
        """All its sizes, or as many kinds as so many draws find: any remainders, and each axis often at an end."""
        if self.box.volume <= min(most, _LISTED):
            return list(filter(self.holds, product(*(range(a, b + 1) for a, b in zip(*self.box, strict=True)))))
        rng = random.Random(0)

        def draw(low: int, high: int) -> int:
            size = round(low * (high / low) ** rng.random())
            return rng.choice([low, high, round_up(size, 16), size, size, *(rng.randint(low, high) for _ in range(3))])

        return list(dict.fromkeys(filter(None, (self._near(tuple(map(draw, *self.box))) for _ in range(most)))))

    def _near(self, wished: Shape) -> Shape | None:
        steps = self.multiples if self.aligned else (1,) * len(wished)
        axes = zip(wished, *self.box, steps, strict=True)
        sizes = tuple(min(round_up(max(size, low), step), high // step * step) for size, low, high, step in axes)
        nudged = (with_size(sizes, axis, size + more) for axis, size in enumerate(sizes) for more in (1, -1))
        return next(filter(self.holds, (sizes, *nudged)), None)


def cells(family: Family, box: Box, widest: float, most: int) -> list[Cell]:
    """Cells that span the box, each with up to `widest` times its least work. Aligned sizes have their own."""
    multiples = tuple(_multiple(family, box, axis) if axis in box.varying else 1 for axis in range(len(box.low)))
    found = [Cell(box, multiples), *([Cell(box, multiples, aligned=False)] if max(multiples) > 1 else [])]
    while len(found) < most and (cell := max(found, key=lambda cell: cell.ratio)).ratio > widest:
        found[found.index(cell) : found.index(cell) + 1] = cell.halves()
    return found


def searched_size(family: Family, cell: Cell) -> Shape | None:
    """The least aligned near its middle, since a plan for that runs the others too. After a stride or a window, a
    result's rows can be aligned where the size is odd."""
    first = next(cell.between(), None) or next(iter(cell.ends()), None)
    if first is None:
        return None
    axis = max(cell.box.varying, default=0)
    nearby = (with_size(first, axis, first[axis] + more) for more in range(_NEARBY))

    def alignments(sizes: Shape) -> list[int]:
        largest_first = sorted(family.at(sizes).operands(), key=lambda operand: -operand.nbytes)
        return [gcd(_VECTOR_BYTES, _pitch(each) * itemsize(each.dtype)) for each in largest_first]

    return min(filter(cell.holds, nearby), key=alignments)


def _pitch(operand: Operand) -> int:
    """Elements from one row to the next."""
    return min((step for step, n in zip(operand.strides, operand.shape, strict=True) if step > 1 < n), default=0)


def _multiple(family: Family, box: Box, axis: int) -> int:
    """Of which a size must be one for the rows of every operand to start on whole vectors, if the size has a say."""
    operands = (family.at(with_size(box.high, axis, box.high[axis] - less)).operands() for less in (1, 0))
    pairs = ((_pitch(less), _pitch(more), itemsize(less.dtype)) for less, more in zip(*operands, strict=True))
    moved = [size for less, more, size in pairs if less and (more - less) * size % _VECTOR_BYTES]
    return _VECTOR_BYTES // min(moved, default=_VECTOR_BYTES)
