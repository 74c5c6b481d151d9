"""The steps that composite plans are made of, as plain data. Each back end turns them into its own kernels."""

from collections.abc import Iterable, Sequence
from itertools import starmap
from operator import add
from typing import NamedTuple, Protocol

import msgspec

from pretune.backends.program import Kernel
from pretune.schema.problem import Problem
from pretune.schema.tensor import Operand, Shape


class Index(msgspec.Struct, frozen=True, gc=False):
    """(shift + the sum of weight * counter) / divisor, over a nest of loops. An inexact division is out of bounds."""

    weights: Shape
    shift: int = 0
    divisor: int = 1

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.weights, self.shift + other, self.divisor)
        return Index(tuple(starmap(add, zip(self.weights, other.weights, strict=True))), self.shift + other.shift)

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, factor: int) -> "Index":
        return Index(tuple([weight * factor for weight in self.weights]), self.shift * factor)

    def __truediv__(self, divisor: int) -> "Index":
        return Index(self.weights, self.shift, divisor)

    def always_below(self, limit: int, extents: Shape) -> bool:
        """Whether it stays in [0, limit) all through these loops."""
        lowest = highest = self.shift
        for weight, extent in zip(self.weights, extents, strict=True):
            if weight < 0:
                lowest += weight * (extent - 1)
            else:
                highest += weight * (extent - 1)
        return self.divisor == 1 and lowest >= 0 and highest < limit


def counters(extents: Sequence[int]) -> list[Index]:
    """The counter of each loop."""
    return [Index((0,) * loop + (1,) + (0,) * (len(extents) - loop - 1)) for loop in range(len(extents))]


def flatten(indices: Iterable[Index], extents: Iterable[int]) -> Index:
    """The row-major position of `indices` in a block of `extents`."""
    pairs = list(zip(indices, extents, strict=True))
    position = pairs[0][0]
    for index, extent in pairs[1:]:
        position = position * extent + index
    return position


class Axis(NamedTuple):
    at: Index
    extent: int
    stride: int


class Access(NamedTuple):
    """One element of a buffer for each turn of the loops. Out of bounds, it reads as zero and is not written."""

    buffer: str
    dtype: str
    axes: tuple[Axis, ...]

    def within(self, *limits: tuple[Index, int]) -> "Access":
        """The same, but also out of bounds where one of these indices reaches its limit."""
        return self._replace(axes=self.axes + tuple(Axis(index, limit, 0) for index, limit in limits))

    def offset(self) -> Index:
        """In elements from the buffer's start."""
        return sum((axis.at * axis.stride for axis in self.axes[1:]), self.axes[0].at * self.axes[0].stride)

    def bounds(self, extents: Shape) -> list[Axis]:
        """The axes that the loops can leave."""
        return [axis for axis in self.axes if not axis.at.always_below(axis.extent, extents)]


def at(operand: Operand, *indices: Index) -> Access:
    axes = zip(indices, operand.shape, operand.strides, strict=True)
    return Access(operand.name, operand.dtype, tuple(Axis(*axis) for axis in axes))


class Copy(NamedTuple):
    """target = source, for each turn of the loops."""

    extents: Shape
    source: Access
    target: Access
    source_alignment: int
    target_alignment: int

    @property
    def buffers(self) -> tuple[str, ...]:
        return (self.source.buffer, self.target.buffer)


class Finish(NamedTuple):
    """target = activation(source * scale_a * scale_b + before + bias) + after, on [batch, rows, columns] with unit
    column stride, rounded once. `aux` takes the activation's argument, or gives that of drelu's and dgelu's slope."""

    source: Operand
    target: Operand
    alignment: int
    scale_a: Operand | None = None  # one value each, or spread over the target's shape as the bias is
    scale_b: Operand | None = None
    before: Operand | None = None
    bias: Operand | None = None  # with a stride of 0 along the axes that it is shared over
    aux: Operand | None = None
    after: Operand | None = None
    activation: str = "identity"
    negative_slope: float = 0.0

    @property
    def operands(self) -> dict[str, Operand]:
        return {role: value for role, value in self._asdict().items() if isinstance(value, Operand)}

    @property
    def buffers(self) -> tuple[str, ...]:
        return tuple(operand.name for operand in self.operands.values())


class Sum(NamedTuple):
    """target[batch, column] = the sum of source[batch, row, column] over the rows."""

    source: Operand
    target: Operand

    @property
    def buffers(self) -> tuple[str, ...]:
        return (self.source.name, self.target.name)


PIECES = ("high", "finite", "middle", "low")


class Split(NamedTuple):
    """target[batch, block, line, i] = the bf16 piece `blocks[block]` of source[batch, line, i], or 0 past its end.

    An f32 value is high + middle + low, where high is its upper half. Finite is high too. Of an infinity or NaN, all
    but high are 0.
    """

    source: Operand
    start: int  # in elements from its buffer's start
    target: Operand
    blocks: tuple[str, ...]
    alignment: int

    @property
    def buffers(self) -> tuple[str, ...]:
        return (self.source.name, self.target.name)


class OwnStep(Protocol):
    """A step that belongs to one op, and brings its own code."""

    @property
    def buffers(self) -> tuple[str, ...]: ...

    def __hash__(self) -> int: ...

    def kernel(self) -> Kernel: ...

    def on_host(self, pointers: Sequence[int]) -> None: ...


class Call(NamedTuple):
    """An inner problem, with a buffer and a byte offset for each of its operands."""

    problem: Problem
    buffers: tuple[str, ...]
    offsets: tuple[int, ...]


KernelStep = Copy | Finish | Sum | Split | OwnStep


class Recipe(NamedTuple):
    """A rewrite applied to one problem. Its buffers are the problem's operands and the scratch tensors, by name."""

    steps: tuple[KernelStep | Call, ...]
    scratch: tuple[Operand, ...] = ()
    full_precision: bool = True

    def then(self, step: KernelStep) -> "Recipe":
        return self._replace(steps=(*self.steps, step))

    @property
    def inner_problems(self) -> list[Problem]:
        return list(dict.fromkeys(step.problem for step in self.steps if isinstance(step, Call)))
