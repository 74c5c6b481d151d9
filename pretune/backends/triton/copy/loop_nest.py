"""A copy's loops, simplified: the fewer and the longer, the wider its loads and stores can be."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from pretune.backends.kernels.source import widest
from pretune.backends.steps import Access, Copy, Index
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import Shape


class Side(NamedTuple):
    offset: Index
    bounds: tuple[tuple[Index, int], ...]  # each index must be in [0, limit)
    alignment: int

    def map(self, change: Callable[[Shape], Shape]) -> "Side":
        bounds = tuple((Index(change(index.weights), index.shift), limit) for index, limit in self.bounds)
        return Side(Index(change(self.offset.weights), self.offset.shift), bounds, self.alignment)

    def run(self, loop: int, extent: int, element_bytes: int) -> int:
        """How many elements along this loop one instruction can move."""
        involved = [(self.offset, 0), *(bound for bound in self.bounds if bound[0].weights[loop])]
        if any(index.weights[loop] != 1 for index, _ in involved):
            return 1
        steps = (step for index, limit in involved for step in (limit, index.shift, *_without(index.weights, loop)))
        return widest(self.alignment // element_bytes, extent, *steps)


class Nest(NamedTuple):
    extents: Shape
    source: Side
    target: Side
    element_bytes: int

    @classmethod
    def of(cls, copy: Copy) -> "Nest":
        """In the order of the target's memory, with neighbours merged and elements as wide as both sides allow."""
        sides = _side(copy.source, copy.source_alignment), _side(copy.target, copy.target_alignment)
        nest = cls(copy.extents, *sides, itemsize(copy.source.dtype))
        order = sorted(range(len(nest.extents)), key=lambda loop: -abs(nest.target.offset.weights[loop]))
        return nest.reordered(order)._clipped()._merged()._clipped()._merged()._widened()._merged()

    @property
    def largest(self) -> int:
        indices = (
            index for side in (self.source, self.target) for index in (side.offset, *(i for i, _ in side.bounds))
        )
        reaches = (
            abs(i.shift) + sum(abs(w) * n for w, n in zip(i.weights, self.extents, strict=True)) for i in indices
        )
        return max(prod(self.extents), *reaches)

    def reordered(self, order: Sequence[int]) -> "Nest":
        def pick(values: Shape) -> Shape:
            return tuple(values[loop] for loop in order)

        return Nest(pick(self.extents), self.source.map(pick), self.target.map(pick), self.element_bytes)

    def _clipped(self) -> "Nest":
        """Stop a loop where it leaves the target for good. Then drop the bounds that hold, and loops of one turn."""
        extents = list(self.extents)
        for index, limit in self.target.bounds:
            if index.shift == 0 and sum(map(abs, index.weights)) == 1 and 1 in index.weights:
                extents[index.weights.index(1)] = min(extents[index.weights.index(1)], limit)
        source, target = (
            side._replace(
                bounds=tuple(bound for bound in side.bounds if not bound[0].always_below(bound[1], tuple(extents)))
            )
            for side in (self.source, self.target)
        )
        turning = [loop for loop, extent in enumerate(extents) if extent > 1] or [0]
        return Nest(tuple(extents), source, target, self.element_bytes).reordered(turning)

    def _merged(self) -> "Nest":
        forms = [
            index.weights
            for side in (self.source, self.target)
            for index in (side.offset, *(i for i, _ in side.bounds))
        ]
        for inner in range(1, len(self.extents)):
            if all(weights[inner - 1] == weights[inner] * self.extents[inner] for weights in forms):
                extents = (
                    *self.extents[:inner],
                    self.extents[inner - 1] * self.extents[inner],
                    *self.extents[inner + 1 :],
                )
                return self._replace(extents=extents).reordered(_without(range(len(extents)), inner - 1))._merged()
        return self

    def _widened(self) -> "Nest":
        last = len(self.extents) - 1
        width = min(side.run(last, self.extents[last], self.element_bytes) for side in (self.source, self.target))

        def scaled(index: Index) -> Index:
            return Index(
                (*(weight // width for weight in index.weights[:last]), index.weights[last]), index.shift // width
            )

        def widened(side: Side) -> Side:
            bounds = (
                (scaled(index), limit // width) if index.weights[last] else (index, limit)
                for index, limit in side.bounds
            )
            return Side(scaled(side.offset), tuple(bounds), side.alignment)

        extents = (*self.extents[:last], self.extents[last] // width)
        return Nest(extents, widened(self.source), widened(self.target), self.element_bytes * width)._clipped()


def _side(access: Access, alignment: int) -> Side:
    bounds = tuple((axis.at, axis.extent) for axis in access.axes)
    return Side(access.offset(), bounds, max(alignment, itemsize(access.dtype)))


def _without(values: Sequence[int], place: int) -> list[int]:
    return [*values[:place], *values[place + 1 :]]
