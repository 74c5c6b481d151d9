"""Families: problems with the sizes that vary between calls taken out."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from math import log2
from typing import Any, NamedTuple

import msgspec

from pretune.schema import fields
from pretune.schema.attention import Attention
from pretune.schema.box import Box
from pretune.schema.conv import Conv
from pretune.schema.cross_entropy import CrossEntropy
from pretune.schema.errors import ProblemError
from pretune.schema.gemm import Gemm
from pretune.schema.norm import Norm
from pretune.schema.operation import Difficulty, Operation, Places
from pretune.schema.pool import Pool
from pretune.schema.resize import Resize
from pretune.schema.tensor import Operand, Shape

Exact = Conv | Gemm | Pool | Attention | Norm | Resize | CrossEntropy  # the table of ops
MOST_FAMILIES = 1024  # that a process remembers


class Family(NamedTuple):
    of: Exact  # the member that stands for all
    places: Places  # of the sizes that vary

    def at(self, sizes: Shape) -> Exact:
        return self.of.resized(self.places, sizes)

    def sizes_of(self, problem: Exact) -> Shape | None:
        """None if the problem only looked like a member: one of its fixed strides is the stand-in's packed one."""
        sizes = problem.sizes(self.places)
        with suppress(ProblemError):
            return sizes if self.at(sizes) == problem else None
        return None

    def over(self, box: Box) -> "Span":
        return Span(self.of, self.places, *box)


def families(problem: "Exact | Span") -> Iterator[Family]:
    """The likeliest first."""
    if isinstance(problem, Span):
        yield problem.family
        return
    named = msgspec.structs.asdict(problem)
    for places, changes in problem.stand_ins():
        if stand_in := _stand_in(type(problem), *(named | changes).values()):
            yield Family(stand_in, places)


@lru_cache(MOST_FAMILIES)  # a running program asks at every new size
def _stand_in(kind: type[Exact], *values: Any) -> Exact | None:
    """None if no other size fits its fixed strides."""
    with suppress(ProblemError):
        return kind(**dict(zip(kind.__struct_fields__, values, strict=True)))
    return None


class Span(Operation, frozen=True, tag="family"):
    """Every size of a family between two corners. It is queued and stored as a problem is, under the family's key.

    Its operands and arithmetic are those of the size in the middle.
    """

    of: Exact
    places: Places
    low: Shape
    high: Shape

    def __post_init__(self) -> None:
        if not (self.family in families(self.of) and len(self.places) == len(self.low) == len(self.high)):
            raise ProblemError("places", f"are not those of a family of {self.of.op}")
        for (name, _), low, high in zip(self.places, self.low, self.high, strict=True):
            fields.whole(name, low, most=fields.whole(name, high, most=fields.MAX_ELEMENTS))
        for corner in self.box:
            self.family.at(corner)

    @property
    def family(self) -> Family:
        return Family(self.of, self.places)

    @property
    def box(self) -> Box:
        return Box(self.low, self.high)

    @property
    def typical(self) -> Exact:
        return self.family.at(self.box.middle)

    @property
    def op(self) -> str:  # type: ignore[override]
        return self.of.op

    @property
    def dtype(self) -> str:
        return self.of.dtype

    @property
    def alignment(self) -> int:
        return self.of.alignment

    @property
    def accumulate(self) -> bool:
        return self.of.accumulate

    @property
    def sm_count(self) -> int | None:
        return self.of.sm_count

    @property
    def flops(self) -> int:
        return self.typical.flops

    @property
    def difficulty(self) -> Difficulty:
        """About one search's time for each doubling of a size, until the searches reach their limit."""
        typical, doublings = self.typical.difficulty, sum(log2(high / low) for low, high in zip(*self.box, strict=True))
        return typical._replace(search=typical.search * (2 + min(doublings, 16)))

    def operands(self) -> tuple[Operand, ...]:
        return self.typical.operands()

    def spelled(self, stand_in: dict[str, Any]) -> dict[str, Any]:
        """The stand-in's canonical fields, with each size that varies as a workload writes it."""
        written = dict(stand_in)
        for place, low, high in zip(self.places, self.low, self.high, strict=True):
            (name, axis), unit = place, self.of.unit(place)
            size = low * unit if low == high else {"between": [low * unit, high * unit]}
            written[name] = size if axis is None else (*written[name][:axis], size, *written[name][axis + 1 :])
        return {name: value for name, value in written.items() if name not in self._at_default}

    @property
    def _at_default(self) -> set[str]:
        optional = {field.name for field in msgspec.structs.fields(self.of) if not field.required}
        return optional & {name for (name, _), high in zip(self.places, self.high, strict=True) if high == 1}

    def words(self, fields: dict[str, Any]) -> list[str]:
        def word(size: Any) -> Any:
            return "{}~{}".format(*size["between"]) if isinstance(size, dict) else size

        for name in fields.keys() & {name for name, _ in self.places}:
            fields[name] = tuple(map(word, fields[name])) if isinstance(fields[name], tuple) else word(fields[name])
        return self.of.words(fields)
