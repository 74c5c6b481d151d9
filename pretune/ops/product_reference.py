"""What convolutions and GEMMs share: a sum of products, then an epilogue."""

from abc import abstractmethod
from math import prod, sqrt
from typing import TypeVar

import numpy as np

from pretune.backends.numpy.steps import activate
from pretune.backends.profiler import Array, Contraction
from pretune.ops.reference import ROUNDOFF, Expected, Pointers, Reference, centred
from pretune.schema.conv import Conv
from pretune.schema.dtypes import FP8
from pretune.schema.gemm import Gemm
from pretune.schema.tensor import Operand, Shape

P = TypeVar("P", Conv, Gemm)

_FAST_MATH = 2.0**-9  # the libraries use the hardware's approximate tanh and exp


class ProductReference(Reference[P]):
    @property
    @abstractmethod
    def contraction(self) -> Contraction:
        """The problem's definition. The kept loops run over the result in row-major order."""

    @property
    def cost(self) -> int:
        return prod(self.contraction.summed)

    def random_values(self, operand: Operand, rng: np.random.Generator) -> Array | None:
        """Scaled so that results are near 1, where activations bend."""
        is_factor = operand in self.problem.sources and self.problem.dtype not in FP8
        return centred(rng) * (self.cost**-0.25 if is_factor else 1)

    def depends_on(self, name: str, element: Shape, index: tuple[Array, ...]) -> Array:
        """Padding counts as zeros that are multiplied. Each summed loop runs along one axis of a factor."""
        kept, summed, factors, _ = self.contraction
        counters = np.array(np.unravel_index(np.ravel_multi_index(index, self.problem.result.shape), kept))
        (factor,), depends = (each for each in factors if each.buffer == name), np.ones(counters.shape[1], bool)
        for axis, position in zip(factor.axes, element, strict=True):
            rest = position * axis.at.divisor - axis.at.shift - np.array(axis.at.weights[: len(kept)]) @ counters
            loops = zip(axis.at.weights[len(kept) :], summed, strict=True)
            step, turns = next((loop for loop in loops if loop[0]), (1, 1))
            depends &= (axis.stride == 0) | ((rest % step == 0) & (rest // step >= 0) & (rest // step < turns))
        return depends

    def summing_error(self, terms: int) -> float:
        """The error allowed in a sum, as a share of the root of the sum of its terms' squares."""
        dtype = self.problem.dtype
        accumulator = ROUNDOFF["f64" if dtype == "f64" else "f32"]
        error = accumulator * (1024 + 4 * sqrt(terms))  # room for Winograd and FFT, and still a fifth of TF32's error
        error += 8 * ROUNDOFF[self.problem.result.dtype]  # split sums may be stored in the result's type
        if dtype not in ("f32", "f64"):
            error += terms * 2.0**-26  # tensor cores truncate as they accumulate, so this part does not average out
        return error + (2.0**-7 if dtype == "tf32" else 2.0**-8 if dtype in FP8 else 0)

    def argument(self, pointers: Pointers, points: Array, addends: list[Array], scale: Array | float = 1) -> Expected:
        """The activation's: the scaled product, what it accumulates into, and the addends."""
        result = self.problem.result
        value, norm = (each * scale for each in self.profiler.contract(self.contraction, pointers, points))
        # Transforms spread error over neighbours, so a point with few or small terms is allowed the typical point's.
        error = self.summing_error(self.cost) * np.maximum(norm, max(np.nan_to_num(norm, posinf=0).mean(), 0.25))
        if self.problem.accumulate:
            addends = [self.read(pointers, result.name, np.unravel_index(points, result.shape)), *addends]
        for addend in addends:
            error = error + ROUNDOFF[result.dtype] * (np.abs(value) + np.abs(addend))
            value = value + addend
        return self.rounded(value, error)

    def activated(self, argument: Expected, activation: str, slope: float = 0.0) -> tuple[Array, Array]:
        """The value, and its error before it is rounded. drelu and dgelu leave the value to the caller."""
        error = argument.tolerance * max(1.2, abs(slope))
        if activation not in ("identity", "relu", "leaky_relu", "drelu") and self.problem.dtype != "f64":
            error = error + _FAST_MATH * (1 + 2 * np.abs(argument.values))
        return activate(argument.values, activation, slope), error

    def rounded(self, value: Array, error: Array) -> Expected:
        return Expected(value, error + 2 * ROUNDOFF[self.problem.result.dtype] * np.abs(value))
