"""The reference of a norm: sums in float64 on the device, and the rest on the host."""

from functools import partial
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from pretune.backends.profiler import Array, Contraction
from pretune.backends.steps import Access, at, counters
from pretune.ops.reference import ROUNDOFF, Expected, Pointers, Reference, centred, rounded_to
from pretune.schema.norm import Norm
from pretune.schema.tensor import Operand, Shape

_SUMS = 64 * ROUNDOFF["f32"]  # a sum's error, as a share of its size or of the root of its terms' squares


class _Solution(NamedTuple):
    """Each statistic's mean and rstd; backward, the averages of dy * weight and of that times the normalized x."""

    mean: Array
    rstd: Array
    drift: Array
    tilt: Array
    others: dict[str, Expected]


class NormReference(Reference[Norm]):
    cost = 1 << 16  # a point takes several gathers
    _solution: _Solution | None = None

    def random_values(self, operand: Operand, rng: np.random.Generator) -> Array | None:
        """Nothing has a mean of zero, and given statistics are not x's own: so every term of a gradient counts."""
        if operand.name == "dy":
            terms = prod(self.problem.input) // self.problem.input[1]
            is_narrow = (self.problem.weight_dtype or self.problem.dtype) == "f16"
            return (centred(rng) + 0.5) * min(1, 8192 / terms if is_narrow else 1)
        if operand.name == "x":
            return centred(rng) + 3
        return rng.uniform(0.6, 1.4, 256) + 1.5 * operand.name.endswith("mean")

    @property
    def factors(self) -> tuple[Operand, ...]:
        return self.problem.sources[:1]

    def depends_on(self, name: str, element: Shape, index: tuple[Array, ...]) -> Array:
        if not self.problem.training:
            same: Array = np.all(np.transpose(index) == element, axis=1)
            return same
        return np.asarray(self._statistic(*index[:2]) == self._statistic(*np.array(element[:2])))

    def expected(self, pointers: Pointers, points: Array) -> dict[str, Expected]:
        problem, index = self.problem, np.unravel_index(points, self.problem.input)
        self._solution = solution = self._solution or self._solve(pointers)
        mean, rstd, drift, tilt = (each[self._statistic(*index[:2])] for each in solution[:4])
        weight = self.read(pointers, "weight", index[1:2]) if problem.weight else 1
        x = self.read(pointers, "x", index)
        share = _SUMS + ROUNDOFF[problem.dtype] / 4  # so that a baseline with 16-bit statistics is roughly right
        normal, reach = (x - mean) * rstd, (np.abs(x) + np.abs(mean)) * rstd
        if problem.direction == "forward":
            bias = self.read(pointers, "bias", index[1:2]) if problem.has_bias else 0
            return {"y": rounded_to(problem.dtype, normal * weight + bias, share * (reach * weight + bias))}
        slope = self.read(pointers, "dy", index) * weight
        spread = np.abs(slope).mean()
        error = share * rstd * (np.abs(slope) + (spread + np.abs(drift) + np.abs(tilt)) * (1 + reach))
        return {"dx": rounded_to(problem.dtype, rstd * (slope - drift - normal * tilt), error)}

    def expected_whole(self, pointers: Pointers) -> dict[str, Expected]:
        assert self._solution
        return self._solution.others

    def _statistic(self, sample: Array, channel: Array) -> Array:
        problem = self.problem
        if problem.by_rows or problem.kind == "batch":
            return sample if problem.by_rows else channel
        return np.asarray(sample * problem.statistics[1] + channel * problem.statistics[1] // problem.input[1])

    def _solve(self, pointers: Pointers) -> _Solution:
        problem, eps, count = (
            self.problem,
            self.problem.scalars["eps"],
            prod(self.problem.input) // prod(self.problem.statistics),
        )
        whole, zeros = partial(self.read_whole, pointers), np.zeros(prod(problem.statistics))
        others: dict[str, tuple[Array, Array]] = {}
        if not problem.training:
            mean, rstd = whole("running_mean"), (whole("running_var") + eps) ** -0.5
        elif problem.direction == "backward":
            mean, rstd = whole("mean") if "mean" in self.operands else zeros, whole("rstd")
        else:
            sums, roots = self._sums(pointers, "x")
            mean = zeros if problem.kind == "rms" else self._by_statistic(sums) / count
            variance = np.maximum(0, self._by_statistic(roots**2) / count - mean**2)
            rstd, share = (variance + eps) ** -0.5, problem.scalars["momentum"]
            unbiased = variance * count / max(1, count - 1)
            for name, new in (("running_mean", mean), ("running_var", unbiased)) if problem.updates_running else ():
                others[name] = ((1 - share) * whole(name) + share * new, _SUMS * (1 + np.abs(new)))
        if problem.direction == "forward":
            # A rounded mean moves a variance that is near zero by a large share of itself.
            others |= {
                "mean": (mean, _SUMS * (1 + np.abs(mean))),
                "rstd": (rstd, _SUMS * rstd * (1 + np.abs(mean) * rstd)),
            }
            drift = tilt = zeros
        else:
            drift, tilt = (each / count * problem.training for each in self._backward(pointers, mean, rstd, others))
        outputs = (each for each in self.operands.values() if each.name in others and each.role != "in")
        checked = {each.name: rounded_to(each.dtype, *others[each.name]) for each in outputs}
        return _Solution(mean, rstd, drift * (problem.kind != "rms"), tilt, checked)

    def _backward(
        self, pointers: Pointers, mean: Array, rstd: Array, others: dict[str, tuple[Array, Array]]
    ) -> tuple[Array, Array]:
        """The sums that `_Solution` has the averages of. The gradients of the weight and bias go into `others`."""
        problem, channels = self.problem, self.problem.input[1]
        slack = _SUMS * sqrt(prod(problem.input) // channels)  # their terms have one sign, more often than not
        if problem.by_rows:
            weight = " weight" * problem.weight
            plain, product = (self._sums(pointers, names + weight)[0] for names in ("dy", "dy x"))
            if not problem.frozen and (problem.weight or problem.has_bias):
                (dbias, size), (dweight, larger) = (self._sums(pointers, each, 1) for each in ("dy", "dy x rstd"))
                shift = self._sums(pointers, "dy mean rstd", 1)[0] if "mean" in self.operands else 0
                others |= {"dbias": (dbias, slack * size), "dweight": (dweight - shift, slack * larger)}
            return plain, (product - mean * plain) * rstd
        (plain, size), (product, larger) = (self._sums(pointers, names) for names in ("dy", "dy x"))
        repeats = len(plain) // len(mean)
        normal = (product - mean.repeat(repeats) * plain) * rstd.repeat(repeats)
        for name, sums, roots in (("dbias", plain, size), ("dweight", normal, larger)):
            others[name] = (
                sums.reshape(-1, channels).sum(0),
                slack * np.linalg.norm(roots.reshape(-1, channels), axis=0),
            )
        weights = np.resize(self.read_whole(pointers, "weight"), len(plain)) if problem.weight else 1
        return self._by_statistic(plain * weights), self._by_statistic(normal * weights)

    def _by_statistic(self, sums: Array) -> Array:
        total: Array = sums.reshape(prod(self.problem.statistics), -1).sum(1)
        return total

    def _sums(self, pointers: Pointers, names: str, kept_axis: int = 0) -> tuple[Array, Array]:
        """Of the product of these operands, and the roots of the terms' squares. They are for each channel of a batch
        norm, each index of that axis of a norm by rows, and else each sample's channel."""
        problem = self.problem
        extents = (*problem.input[:2], prod(problem.input[2:]))
        order = (1, 0, 2) if kept_axis or problem.kind == "batch" else (0, 1, 2)
        loops, kept = counters(extents), 1 if problem.by_rows or problem.kind == "batch" else 2
        sample, channel, pixel = (loops[order.index(axis)] for axis in range(3))

        def access(operand: Operand) -> Access:
            if len(operand.shape) == 1:
                return at(operand, channel if operand.name == "weight" else sample)
            flat = operand._replace(shape=extents, strides=(*operand.strides[:2], operand.strides[-1]))
            return at(flat, sample, channel, pixel)

        ordered = tuple(extents[axis] for axis in order)
        factors = tuple(access(self.operands[name]) for name in names.split())
        return self.profiler.contract(
            Contraction(ordered[:kept], ordered[kept:], factors), pointers, np.arange(prod(ordered[:kept]))
        )


REFERENCE = NormReference
