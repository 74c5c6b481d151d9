"""How a CUDA kernel's sizes are spelled: as constants for one problem, or as arguments for a range.

With arguments, a few compilations serve a whole range. What shapes the code, such as a vector's width, stays constant.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from pretune.backends.program import Scalar
from pretune.backends.steps import Index

_SMALL_LOOP = 16
_DECLARATIONS = """struct Sizes { long long at[%d]; };
inline unsigned quotient(unsigned n, const long long* by) { return (__umulhi(n, (unsigned)by[1]) + n) >> (int)by[2]; }
inline unsigned long long quotient(unsigned long long n, const long long* by) { return n / by[0]; }
"""


class Sizes:
    """Spells each size as a constant."""

    def signed(self, size: int) -> str:
        return str(int(size))

    def unsigned(self, size: int) -> str:
        return f"{size}u"

    def place(self, size: int) -> int:
        """For a template's parameter, which must be constant: the size, or else its place among the arguments."""
        return size

    def remainder(self, flat: str, extent: int) -> str:
        """The remainder of `flat`, and then a statement that divides it."""
        return f"{flat} % {extent}u; {flat} /= {extent}u;"


CONSTANTS = Sizes()


class SizeArguments(Sizes):
    """Collects the sizes for the kernel's first parameter, and spells each as a read from that."""

    def __init__(self) -> None:
        self._values: list[int] = []

    def signed(self, size: int) -> str:
        return f"((offset_t)sizes.at[{self.place(size)}])"

    def unsigned(self, size: int) -> str:
        return f"((position_t)sizes.at[{self.place(size)}])"

    def place(self, size: int) -> int:
        self._values.append(size)
        return len(self._values) - 1

    def remainder(self, flat: str, extent: int) -> str:
        by = self.place(extent)
        self._values += division(extent)
        quotient = f"quotient({flat}, sizes.at + {by})"
        return f"{flat} - {quotient} * (position_t)sizes.at[{by}]; {flat} = {quotient};"

    def declarations(self) -> str:
        return _DECLARATIONS % len(self._values)

    def argument(self) -> Scalar:
        return Scalar(struct.pack(f"{len(self._values)}q", *self._values))


class Fields(NamedTuple):
    """A struct's initializer. Where NAME's sizes are arguments, NAME_FIXED has zeros for them, and so is constant."""

    sizes: Sequence[int]
    constants: Sequence[int]

    def __call__(self, sizes: Sizes) -> str:
        return ", ".join([*map(sizes.signed, self.sizes), *map(str, self.constants)])


def division(divisor: int) -> tuple[int, int]:
    """The multiplier and shift with which `quotient` divides any number below 2^31."""
    shift = (divisor - 1).bit_length()
    return ((1 << shift) - divisor << 32) // divisor + 1, shift


def counting(extents: Sequence[int], flat: str, sizes: Sizes = CONSTANTS, *, first: int = 0, width: int = 1) -> str:
    """Statements that split a row-major position into the counters i<first>, i<first + 1>, ...

    Small inner loops stay constant until they fill a store of `width` elements, which then share their other counters.
    """
    statements = []
    for loop in range(len(extents) - 1, 0, -1):
        extent = extents[loop]
        is_constant = width > 1 and extent <= _SMALL_LOOP
        width = width // min(width, extent & -extent) if is_constant else 1
        remainder = (CONSTANTS if is_constant else sizes).remainder(flat, extent)
        statements.append(f"const offset_t i{first + loop} = {remainder}")
    return " ".join([*statements, f"const offset_t i{first} = {flat};"]) if extents else ""


def linear(index: Index, sizes: Sizes = CONSTANTS) -> str:
    """A weight of 1 stays constant, so that the compiler sees which elements are neighbours."""
    weights = {loop: 1 if weight == 1 else sizes.signed(weight) for loop, weight in enumerate(index.weights) if weight}
    terms = [f"i{loop} * {weight}" for loop, weight in weights.items()]
    return f"({' + '.join([*terms, sizes.signed(index.shift)])})"


def inside(bounds: Sequence[tuple[Index, int]], sizes: Sizes = CONSTANTS) -> str:
    """An expression that is true where each index is in [0, limit)."""
    tests = [f"(position_t){linear(index, sizes)} < {sizes.unsigned(limit * index.divisor)}" for index, limit in bounds]
    tests += [f"{linear(index, sizes)} % {index.divisor} == 0" for index, _ in bounds if index.divisor > 1]
    return f"({' && '.join(tests) or 'true'})"
