"""Kernels whose sizes are arguments, so that a few compilations serve a whole range. They are made from the exact ones.

What shapes the code stays constant, such as a vector's width. A number that a template needs as a constant, and that is
made an argument here, fails to compile.
"""

import re
import struct
from functools import lru_cache

from pretune.backends.program import Kernel, Scalar, VaryingSizes
from pretune.schema.errors import PlanError

_NUMBER = re.compile(r"(?<![\w-])(?!(?<=\* )1\b)(-?\d+)(u?)\b")  # but not a stride of 1
_COUNTER = re.compile(r"\b(\w+) % (\d+)u; \1 /= \2u;")
_MATRIX_STRIDES = re.compile(r"(Matrix<\w+), (\d+), (\d+)")
_SMALL_LOOP = 16
_PREAMBLE = """struct Sizes { long long at[%d]; };
inline unsigned quotient(unsigned n, const long long* by) { return (__umulhi(n, (unsigned)by[1]) + n) >> (int)by[2]; }
inline unsigned long long quotient(unsigned long long n, const long long* by) { return n / by[0]; }
"""


def for_any_size(kernel: Kernel) -> Kernel:
    if any(isinstance(argument, Scalar) for argument in kernel.arguments):
        return kernel  # it takes its sizes as it is
    if kernel.varying is None:
        raise PlanError(f"the kernel {kernel.name} is compiled for one size")
    header = kernel.source[: kernel.source.index("\n//") + 1]  # the prelude begins with a comment
    values = dict(line.split(" ", 2)[1:] for line in header.splitlines())
    sizes = _Sizes()
    for name, _, most in (each.partition(":") for each in kernel.varying.definitions.split()):
        if most:
            values[f"{name}_FIXED"] = _NUMBER.sub("0", values[name], int(most))
        values[name] = _NUMBER.sub(sizes.number, values[name], int(most or 0))
    if "COUNTERS" in values:
        sizes.unfilled = int(values["WIDTH"]) if kernel.name == "pretune_copy" else 1
        values["COUNTERS"] = _COUNTER.sub(sizes.counter, values["COUNTERS"])
    if "PARAMETERS" in values:
        values["PARAMETERS"] = _MATRIX_STRIDES.sub(sizes.matrix, values["PARAMETERS"])
    header, template = (
        "".join(f"#define {name} {value}\n" for name, value in values.items()),
        kernel.source[len(header) :],
    )
    return kernel._replace(
        source=_PREAMBLE % len(sizes) + header + _template(kernel.name, kernel.varying, template),
        arguments=(Scalar(struct.pack(f"{len(sizes)}q", *sizes)), *kernel.arguments),
    )


def division(divisor: int) -> tuple[int, int]:
    """The multiplier and shift with which `quotient` divides any number below 2^31."""
    shift = (divisor - 1).bit_length()
    return ((1 << shift) - divisor << 32) // divisor + 1, shift


class _Sizes(list[int]):
    """The arguments so far. Each method takes numbers out of the source, and gives what reads them."""

    # A copy's innermost loops stay constant until they fill a store, so that its elements share their other counters.
    unfilled = 1

    def number(self, match: re.Match[str]) -> str:
        return f"(({'position_t' if match[2] else 'offset_t'})sizes.at[{self._place(int(match[1]))}])"

    def matrix(self, match: re.Match[str]) -> str:
        return f"{match[1]}, {self._place(int(match[2]))}, {self._place(int(match[3]))}"

    def counter(self, loop: re.Match[str]) -> str:
        flat, extent = loop[1], int(loop[2])
        if self.unfilled > 1 and extent <= _SMALL_LOOP:
            self.unfilled //= min(self.unfilled, extent & -extent)
            return loop[0]
        self.unfilled, by = 1, self._place(extent, *division(extent))
        quotient = f"quotient({flat}, sizes.at + {by})"
        return f"{flat} - {quotient} * (position_t)sizes.at[{by}]; {flat} = {quotient};"

    def _place(self, *numbers: int) -> int:
        self.extend(numbers)
        return len(self) - len(numbers)


@lru_cache(maxsize=64)
def _template(kernel: str, varying: VaryingSizes, text: str) -> str:
    for pattern, replacement in varying.respelled:
        text = re.sub(pattern, replacement, text)
    for name in varying.functions.split():
        text = re.sub(rf"\b{name}\((?=(const )?\w+\*? \(?&?\w)", f"{name} (const Sizes& sizes, ", text)  # defined
        text = re.sub(rf"\b{name}\(", f"{name}(sizes, ", text)  # called
    return text.replace(f" {kernel}(", f" {kernel}(const Sizes sizes, ")
