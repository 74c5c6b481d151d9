"""The reference of pooling, computed on the host from the elements that each point depends on."""

from functools import cached_property
from math import prod, sqrt

import numpy as np
from msgspec.structs import replace

from pretune.backends.profiler import Array
from pretune.ops import planner
from pretune.ops.reference import ROUNDOFF, Expected, Pointers, Reference, centred
from pretune.schema.dtypes import numpy_dtype
from pretune.schema.pool import Pool
from pretune.schema.record import Policy
from pretune.schema.tensor import Operand, Shape

_GATHERED_AT_ONCE = 1 << 20
_TIED_VALUES = 32  # so few that many windows hold their maximum twice


class PoolReference(Reference[Pool]):
    @cached_property
    def _windows(self) -> list[tuple[Array, Array, Array]]:
        """For each axis and output: its first pixel, the one after its last, and its factor of an average's count."""
        problem, found = self.problem, []
        for axis, (size, outputs) in enumerate(zip(problem.input[2:], problem.output[2:], strict=True)):
            output, after = np.arange(outputs), 0
            start, stop = output * size // outputs, -(-(output + 1) * size // outputs)
            if not problem.size:
                start, after = output * problem.stride[axis] - problem.padding[axis][0], problem.padding[axis][1]
                stop = np.minimum(start + problem.window[axis], size + after)
            first, end = np.maximum(start, 0), np.minimum(stop, size)
            found.append((first, end, stop - start if problem.count_padding else end - first))
        return found

    @cached_property
    def _reaches(self) -> Shape:
        """For each axis, the most elements that one of the result depends on."""
        if self.problem.direction == "forward":
            return self.problem.taps
        covers = (np.searchsorted(first, end) - np.arange(len(first)) for first, end, _ in self._windows)
        return tuple(int(each.max()) for each in covers)

    @property
    def cost(self) -> int:
        return prod(self._reaches) * max(1, self.profiler.reference_terms // _GATHERED_AT_ONCE)

    def random_values(self, operand: Operand, rng: np.random.Generator) -> Array | None:
        if operand.name == "indices":
            return None
        return centred(rng, _TIED_VALUES) if (self.problem.mode, operand.name) == ("max", "x") else centred(rng)

    def derive_inputs(self, pointers: Pointers) -> None:
        """Indices must lie in their windows, so they come from a forward pass. `expected` reads them as they are."""
        if self.problem.mode == "max" and self.problem.direction == "backward":
            x, profiler = self.operands["x"], self.profiler
            profiler.fill(pointers["x"], x, centred(np.random.default_rng(0)).astype(numpy_dtype(x.dtype)))
            forward = next(planner.defaults(profiler.backend, replace(self.problem, direction="forward"), Policy(0)))
            forward.executable.launch([pointers[name] for name in ("x", "y", "indices")], 0, profiler.stream)
            profiler.synchronize()

    @property
    def factors(self) -> tuple[Operand, ...]:
        return self.problem.sources[:1]

    def depends_on(self, name: str, element: Shape, index: tuple[Array, ...]) -> Array:
        depends: Array = (index[0] == element[0]) & (index[1] == element[1])
        for axis, (theirs, ours) in enumerate(zip(element[2:], index[2:], strict=True)):
            pixel, output = (theirs, ours) if name == "x" else (ours, theirs)
            first, end, _ = self._windows[axis]
            depends &= (first[output] <= pixel) & (pixel < end[output])
        return depends

    def expected(self, pointers: Pointers, points: Array) -> dict[str, Expected]:
        at_once = max(1, _GATHERED_AT_ONCE // prod(self._reaches))
        parts = [self._at(pointers, points[start : start + at_once]) for start in range(0, len(points), at_once)]
        return {
            name: Expected(*map(np.concatenate, zip(*(part[name] for part in parts), strict=True))) for name in parts[0]
        }

    def _at(self, pointers: Pointers, points: Array) -> dict[str, Expected]:
        """Arrays have a row for each point and a column for each tap of the window."""
        problem, forward = self.problem, self.problem.direction == "forward"
        n, c, *place = (each[:, None] for each in np.unravel_index(points, problem.result.shape))
        taps = np.unravel_index(np.arange(prod(self._reaches)), self._reaches)
        in_x, in_y, real, count = [], [], np.ones((len(points), len(taps[0])), bool), np.ones(1)
        for here, tap, (first, end, counts) in zip(place, taps, self._windows, strict=True):
            wanted = here + 0 * tap if forward else np.searchsorted(end, here, "right") + tap
            output = np.minimum(wanted, len(first) - 1)
            at = first[output] + tap if forward else here + 0 * tap
            real &= (output == wanted) & (first[output] <= at) & (at < end[output])
            count = count * np.maximum(1, counts[output])
            in_x.append(np.where(real, at, 0))
            in_y.append(output)

        def gathered(name: str) -> Array:
            index = np.broadcast_arrays(n, c, *(in_x if name == "x" else in_y), real)[:-1]
            return self.read(pointers, name, tuple(each.ravel() for each in index)).reshape(real.shape)

        values, pixel = gathered("x" if forward else "y"), np.ravel_multi_index(in_x, problem.input[2:])
        if forward and problem.mode == "max":
            best = (np.arange(len(points)), np.where(real, values, -np.inf).argmax(axis=1))
            exact = np.zeros(len(points))
            return {"y": Expected(values[best], exact), "indices": Expected(pixel[best], exact)}
        terms = (
            np.where(real & (gathered("indices") == pixel), values, 0)
            if problem.mode == "max"
            else real * values / count
        )
        accumulator = ROUNDOFF["f64" if problem.dtype == "f64" else "f32"]
        share = 2 * ROUNDOFF[problem.dtype] + accumulator * (8 + 4 * sqrt(terms.shape[1]))
        value = terms.sum(axis=1)
        underflow = 2.0**-24 if problem.dtype == "f16" else 0
        return {
            problem.result.name: Expected(value, share * (np.linalg.norm(terms, axis=1) + np.abs(value)) + underflow)
        }


REFERENCE = PoolReference
