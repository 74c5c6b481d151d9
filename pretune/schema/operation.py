"""What every op answers, so that general code never asks which op it has."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, ClassVar, Literal, NamedTuple, Self

import msgspec

from pretune.schema.tensor import Operand, Shape

PASSES = ("forward", "backward")
Place = tuple[str, int | None]  # a field, and for a shape the axis
Places = tuple[Place, ...]
StandIns = Iterator[tuple[Places, dict[str, Any]]]


class Difficulty(NamedTuple):
    """A guess from a problem's fields alone, by which jobs are ordered. It never decides which plan runs."""

    arithmetic: float = 1.05  # times its flops: what a GPU library's default is likely to spend, and a plan need not
    traffic: float = 1.05  # the same for its bytes
    search: float = 1.0  # times the usual tuning time


class Operation(
    msgspec.Struct,
    frozen=True,
    cache_hash=True,
    omit_defaults=True,
    repr_omit_defaults=True,
    forbid_unknown_fields=True,
    tag_field="op",
):
    """Construction validates the fields and puts them in canonical form, so equal problems compare equal."""

    op: ClassVar[str]  # the same as its tag
    plural: ClassVar[str] = ""  # what reports call its problems, if not by `op`
    rate_unit: ClassVar[Literal["GB/s", "TFLOP/s"]] = "GB/s"  # in which reports give its speed
    may_vary: ClassVar[frozenset[Place]] = frozenset()  # in one of its families
    # Numbers that a call chooses and that decide no plan, with the values that tuning gives them. A launch takes them
    # after its pointers, as `scalar_words` gives them.
    scalars: ClassVar[dict[str, float]] = {}

    def operands(self) -> tuple[Operand, ...]:
        """The pointers in launch order: the sources, the result, then any others."""
        raise NotImplementedError

    def passes(self) -> tuple[tuple[Operand, ...], ...]:
        """The parts that can be launched apart, each with its sources and then its outputs."""
        return (self.operands(),)

    def words(self, fields: dict[str, Any]) -> list[str]:
        """Take out of the canonical fields those that have a shorter spelling than name=value, and give that."""
        raise NotImplementedError

    def stand_ins(self) -> StandIns:
        """For each of its families, the likeliest first: the sizes that vary, and the changes to its fields that give
        the one member that stands for all. Every member must arrive at the same one."""
        return iter(())

    def unit(self, place: Place) -> int:
        """A family counts a stride in these."""
        return 1

    def sizes(self, places: Places) -> Shape:
        """A field that is None is packed: one unit."""
        values = (getattr(self, name) if axis is None else getattr(self, name)[axis] for name, axis in places)
        return tuple((value or 0) // self.unit(place) or 1 for value, place in zip(values, places, strict=True))

    def resized(self, places: Places, sizes: Shape) -> Self:
        changes: dict[str, Any] = {}
        for (name, axis), size in zip(places, sizes, strict=True):
            if axis is None:
                changes[name] = size * self.unit((name, axis))
            else:
                changes.setdefault(name, list(getattr(self, name)))[axis] = size
        return msgspec.structs.replace(self, **changes)

    @property
    def flops(self) -> int:
        raise NotImplementedError

    @property
    def difficulty(self) -> Difficulty:
        return Difficulty()

    @property
    def fused(self) -> bool:
        """Whether an epilogue follows."""
        return False

    @property
    def streamed(self) -> str | None:
        """The operand that a model reads once a step, so that a call finds it in memory and not in a cache."""
        return None

    @property
    def sources(self) -> tuple[Operand, ...]:
        """What the result is computed from, before any epilogue."""
        return tuple(takewhile(lambda operand: operand.role == "in", self.operands()))

    @property
    def result(self) -> Operand:
        return next(operand for operand in self.operands() if operand.role != "in")


def scalar_words(values: Iterable[float]) -> list[int]:
    """The bits of each as an f64."""
    return memoryview(array("d", values)).cast("B").cast("Q").tolist()


def scalar_values(words: Iterable[int]) -> list[float]:
    return list(array("d", array("Q", words).tobytes()))


def batch_and_space(rank: int) -> Places:
    """Of an `input` of [N, C, *spatial]."""
    return tuple(("input", axis) for axis in range(rank) if axis != 1)
