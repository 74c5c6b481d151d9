"""How a CUDA kernel's sizes are spelled: as constants for one problem, or as arguments for a range.

With arguments, a few compilations serve a whole range. What shapes the code, such as a vector's width, stays constant.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from pretune.backends.program import Scalar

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

    def remainder(self, flat: str, extent: int) -> str:
        """The remainder of `flat`, and then a statement that divides it."""
        return f"{flat} % {extent}u; {flat} /= {extent}u;"


CONSTANTS = Sizes()


class SizeArguments(Sizes):
    """Collects the sizes for the kernel's first parameter, and spells each as a read from that."""

    def __init__(self) -> None:
        self._values: list[int] = []

    def signed(self, size: int) -> str:
        return f"((offset_t)sizes.at[{self._place(size)}])"

    def unsigned(self, size: int) -> str:
        return f"((position_t)sizes.at[{self._place(size)}])"

    def _place(self, size: int) -> int:
        self._values.append(size)
        return len(self._values) - 1

    def remainder(self, flat: str, extent: int) -> str:
        by = self._place(extent)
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


def counting(extents: Sequence[int], flat: str, sizes: Sizes = CONSTANTS, *, first: int = 0) -> str:
    """Statements that split a row-major position into the counters i<first>, i<first + 1>, ..."""
    inner = range(len(extents) - 1, 0, -1)
    statements = [f"const offset_t i{first + loop} = {sizes.remainder(flat, extents[loop])}" for loop in inner]
    return " ".join([*statements, f"const offset_t i{first} = {flat};"]) if extents else ""
