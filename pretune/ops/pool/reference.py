"""The reference of pooling, computed on the host from the elements that each point depends on."""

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
    @property
    def cost(self) -> int:
        return prod(self.problem.window) * max(1, self.profiler.reference_terms // _GATHERED_AT_ONCE)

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
        problem = self.problem
        depends: Array = (index[0] == element[0]) & (index[1] == element[1])
        for axis, (theirs, ours) in enumerate(zip(element[2:], index[2:], strict=True)):
            pixel, output = (theirs, ours) if name == "x" else (ours, theirs)
            tap = np.asarray(pixel + problem.padding[axis][0] - output * problem.stride[axis])
            depends &= (tap >= 0) & (tap < problem.window[axis])
        return depends

    def expected(self, pointers: Pointers, points: Array) -> dict[str, Expected]:
        at_once = max(1, _GATHERED_AT_ONCE // prod(self.problem.window))
        parts = [self._at(pointers, points[start : start + at_once]) for start in range(0, len(points), at_once)]
        return {
            name: Expected(*map(np.concatenate, zip(*(part[name] for part in parts), strict=True))) for name in parts[0]
        }

    def _at(self, pointers: Pointers, points: Array) -> dict[str, Expected]:
        """Arrays have a row for each point and a column for each tap of the window."""
        problem, forward = self.problem, self.problem.direction == "forward"
        n, c, *place = (each[:, None] for each in np.unravel_index(points, problem.result.shape))
        taps = np.unravel_index(np.arange(prod(problem.window)), problem.window)
        in_x, in_y, real, count = [], [], np.ones((len(points), len(taps[0])), bool), np.ones(1)
        for axis, (here, tap) in enumerate(zip(place, taps, strict=True)):
            size, outputs, step = problem.input[2 + axis], problem.output[2 + axis], problem.stride[axis]
            before, after = problem.padding[axis]
            output = here if forward else (here + before - tap) // step
            start = output * step - before
            real &= (start + tap >= 0) & (start + tap < size) & (output >= 0) & (output < outputs)
            real &= forward | (start + tap == here)
            low, high = (-before, size + after) if problem.count_padding else (0, size)
            count = count * np.maximum(1, np.minimum(start + problem.window[axis], high) - np.maximum(start, low))
            in_x.append(np.clip(start + tap, 0, size - 1))
            in_y.append(np.clip(output, 0, outputs - 1))

        def gathered(name: str) -> Array:
            index = np.broadcast_arrays(n, c, *(in_x if name == "x" else in_y), real)[:-1]
            return self.read(pointers, name, tuple(each.ravel() for each in index)).reshape(real.shape)

        values, pixel = gathered("x" if forward else "y"), np.ravel_multi_index(in_x, problem.input[2:])
        if forward and problem.mode == "max":
            first = (np.arange(len(points)), np.where(real, values, -np.inf).argmax(axis=1))
            exact = np.zeros(len(points))
            return {"y": Expected(values[first], exact), "indices": Expected(pixel[first], exact)}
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
