"""What a problem's outputs must be at chosen points, in float64, and by how much rounding may move them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from math import prod
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from pretune.backends.profiler import Array, Launch, Profiler
from pretune.schema.operation import Operation
from pretune.schema.tensor import Operand, Shape

P = TypeVar("P", bound=Operation)
Pointers = Mapping[str, int]  # by operand

ROUNDOFF = {"f16": 2.0**-11, "bf16": 2.0**-8, "f32": 2.0**-24, "f64": 2.0**-53}
DISTINCT_VALUES = 1 << 14
_MOST_POINTS, _LEAST_POINTS = 1 << 15, 1 << 7


class Expected(NamedTuple):
    values: Array
    tolerance: Array

    def admits(self, found: Array, slack: float = 1) -> Array:
        close: Array = np.abs(found - self.values) <= slack * self.tolerance
        return close


Finding = tuple[str, Expected, Array]  # what was looked at, what it should be, and what it is


class Reference(ABC, Generic[P]):
    """One op's definition, computed by no library and by no code that a plan shares."""

    unbounded: tuple[str, ...] = ()  # outputs that need not be finite everywhere

    def __init__(self, profiler: Profiler, problem: P) -> None:
        self.profiler, self.problem = profiler, problem
        self.operands = {operand.name: operand for operand in problem.operands()}

    @property
    @abstractmethod
    def cost(self) -> int:
        """Of one point, in the profiler's `reference_terms`."""

    @abstractmethod
    def random_values(self, operand: Operand, rng: np.random.Generator) -> Array | None:
        """What to draw an input's elements from, or None if `derive_inputs` makes them."""

    def derive_inputs(self, pointers: Pointers) -> None:
        """Make the inputs that cannot be random. The other operands may be overwritten."""

    @abstractmethod
    def expected(self, pointers: Pointers, points: Array) -> dict[str, Expected]:
        """The outputs that have an element for each of the result's, at row-major points of it. An accumulated
        output must hold its starting values."""

    @abstractmethod
    def depends_on(self, name: str, element: Shape, index: tuple[Array, ...]) -> Array:
        """For these elements of the result: whether the definition reads that element of one of the `factors`."""

    @property
    def factors(self) -> tuple[Operand, ...]:
        """The inputs in which data may hold NaN or infinity."""
        return self.problem.sources

    def expected_whole(self, pointers: Pointers) -> dict[str, Expected]:
        """The other outputs, which are packed. The result has been checked, and they may be computed from it."""
        return {}

    def study(self, pointers: Pointers, launch: Launch) -> bool:
        """Learn what the op leaves to a plan, by running it on other inputs. Returns whether any was overwritten."""
        return False

    def examine(self, pointers: Pointers, witness: Pointers | None) -> Iterable[Finding] | None:
        """For an op whose outputs do not follow the result's points: all that is checked of them, in place of that."""
        return None

    def read(self, pointers: Pointers, name: str, index: tuple[Array, ...]) -> Array:
        operand = self.operands[name]
        return self.profiler.gather(pointers[name], operand.dtype, offsets_of(operand, index))

    def read_whole(self, pointers: Pointers, name: str) -> Array:
        """Of a packed operand."""
        operand = self.operands[name]
        return self.profiler.gather(pointers[name], operand.dtype, np.arange(operand.size))

    def points(self) -> Array:
        return choose_points(self.problem.result.shape, self.cost, self.profiler.reference_terms)


def rounded_to(dtype: str, values: Array, error: Array) -> Expected:
    """Values that may be off by `error` before they are stored as that type."""
    underflow = 2.0**-24 if dtype == "f16" else 0
    return Expected(values, error + 2 * ROUNDOFF[dtype] * np.abs(values) + underflow)


def centred(rng: np.random.Generator, count: int = DISTINCT_VALUES) -> Array:
    """Normal values with a mean of exactly zero, or long sums would drift."""
    values = rng.standard_normal(count // 2)
    return np.concatenate([values, -values])


def choose_points(shape: Shape, terms_per_point: int, budget: int) -> Array:
    """Every point if the budget allows. Else the corners, a random sample, and as many again on the edges."""
    count = min(_MOST_POINTS, max(_LEAST_POINTS, budget // terms_per_point))
    if prod(shape) <= count:
        return np.arange(prod(shape))
    rng, last = np.random.default_rng(0), np.array(shape)[:, None] - 1
    indices = rng.integers(last + 1, size=(len(shape), count))
    edges = indices[:, ::2]
    edges[...] = np.where(rng.random(edges.shape) < 0.5, last * rng.integers(2, size=edges.shape), edges)
    corners = np.indices([2] * len(shape)).reshape(len(shape), -1) * last
    points: Array = np.unique(np.ravel_multi_index(tuple(np.hstack([corners, indices])), shape))
    return points


def indices_of(operand: Operand, offsets: Array) -> tuple[Array, ...]:
    index = [np.zeros_like(offsets)] * len(operand.shape)
    for axis in sorted(range(len(index)), key=lambda axis: -operand.strides[axis]):
        if operand.shape[axis] > 1:
            index[axis], offsets = np.divmod(offsets, operand.strides[axis])
    return tuple(index)


def offsets_of(operand: Operand, indices: tuple[Array, ...]) -> Array:
    offsets: Array = np.array(operand.strides) @ np.array(indices)
    return offsets
