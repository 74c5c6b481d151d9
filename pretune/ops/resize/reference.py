"""The reference of resizing, computed on the host from the elements that each point depends on."""

from functools import cached_property
from math import prod, sqrt

import numpy as np

from pretune.backends.profiler import Array
from pretune.ops.reference import ROUNDOFF, Expected, Pointers, Reference, centred, rounded_to
from pretune.schema.resize import Resize
from pretune.schema.tensor import Operand, Shape

_GATHERED_AT_ONCE = 1 << 18


class ResizeReference(Reference[Resize]):
    @cached_property
    def _links(self) -> list[tuple[Array, Array, Array]]:
        """For each axis, the pairs of an index of the result and one of the source, in order, with their weights."""
        problem, found = self.problem, []
        for old, new, step in zip(problem.input[2:], problem.output[2:], problem.steps, strict=True):
            in_y, half = np.arange(new), 0.5 * (problem.mode != "nearest" and not problem.align_corners)
            place = (in_y + half) * float(np.float32(step))
            if problem.mode == "linear":
                place = np.maximum(place - half, 0)
                in_y, in_x = np.tile(in_y, 2), np.concatenate([place // 1, place // 1 + 1])
                weights = np.concatenate([1 - place % 1, place % 1])
            else:  # the rounding of the coordinate is part of the definition
                in_x, weights = place.astype(np.float32) // 1, np.ones(new)
            pair = (in_y, np.minimum(in_x, old - 1).astype(int))[:: 1 if problem.direction == "forward" else -1]
            order = np.argsort(pair[0], kind="stable")
            found.append((pair[0][order], pair[1][order], weights[order]))
        return found

    @cached_property
    def _reaches(self) -> Shape:
        return tuple(int(np.bincount(results).max()) for results, _, _ in self._links)

    @property
    def cost(self) -> int:
        return prod(self._reaches) * max(1, self.profiler.reference_terms // _GATHERED_AT_ONCE)

    def random_values(self, operand: Operand, rng: np.random.Generator) -> Array | None:
        return centred(rng)

    def depends_on(self, name: str, element: Shape, index: tuple[Array, ...]) -> Array:
        """A coordinate that rounds to a whole number may bring in the next element, with a weight of zero."""
        depends: Array = (index[0] == element[0]) & (index[1] == element[1])
        for (results, sources, _), theirs, ours in zip(self._links, element[2:], index[2:], strict=True):
            slack = self.problem.mode == "linear"
            is_forward = self.problem.direction == "forward"
            reached = results[np.abs(sources - theirs) <= slack * is_forward]
            depends &= np.isin(ours, [reached + step for step in ((-1, 0, 1) if slack and not is_forward else (0,))])
        return depends

    def expected(self, pointers: Pointers, points: Array) -> dict[str, Expected]:
        at_once = max(1, _GATHERED_AT_ONCE // prod(self._reaches))
        parts = [self._at(pointers, points[start : start + at_once]) for start in range(0, len(points), at_once)]
        return {self.problem.result.name: Expected(*map(np.concatenate, zip(*parts, strict=True)))}

    def _at(self, pointers: Pointers, points: Array) -> Expected:
        """Arrays have a row for each point, and a column for each choice of one link on each axis."""
        problem = self.problem
        n, c, *place = (each[:, None] for each in np.unravel_index(points, problem.result.shape))
        taps, index, weight = np.unravel_index(np.arange(prod(self._reaches)), self._reaches), [n, c], np.ones(1)
        for here, tap, (results, sources, weights) in zip(place, taps, self._links, strict=True):
            wanted = np.searchsorted(results, here) + tap
            link = np.minimum(wanted, len(results) - 1)
            weight = weight * np.where((link == wanted) & (results[link] == here), weights[link], 0)
            index.append(sources[link])
        flat = tuple(each.ravel() for each in np.broadcast_arrays(*index))
        values = self.read(pointers, problem.sources[0].name, flat).reshape(weight.shape)
        terms = values * weight
        # A weight is off by as much as its coordinate's rounding.
        blur = 4 * sum(problem.input[2:]) * (problem.mode == "linear")
        error = ROUNDOFF["f32"] * (8 + 4 * sqrt(len(taps[0])) + blur) * (np.linalg.norm(values, axis=1) + 1)
        return rounded_to(
            problem.dtype, terms.sum(axis=1), error + ROUNDOFF[problem.dtype] * np.linalg.norm(terms, axis=1)
        )


REFERENCE = ResizeReference
