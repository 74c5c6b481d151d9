"""What every op answers, so that general code never asks which op it has."""

from itertools import takewhile
from typing import Any, ClassVar

import msgspec

from pretune.schema.tensor import Operand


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
    since_format: ClassVar[int] = 1  # readers of an earlier format do not know the op, and must not meet it

    def operands(self) -> tuple[Operand, ...]:
        """The pointers in launch order: the sources, the result, then any others."""
        raise NotImplementedError

    def words(self, fields: dict[str, Any]) -> list[str]:
        """Take out of the canonical fields those that have a shorter spelling than name=value, and give that."""
        raise NotImplementedError

    @property
    def flops(self) -> int:
        raise NotImplementedError

    @property
    def fused(self) -> bool:
        """Whether an epilogue follows."""
        return False

    @property
    def sources(self) -> tuple[Operand, ...]:
        """What the result is computed from, before any epilogue."""
        return tuple(takewhile(lambda operand: operand.role == "in", self.operands()))

    @property
    def result(self) -> Operand:
        return next(operand for operand in self.operands() if operand.role != "in")
