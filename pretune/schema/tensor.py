"""Strided tensors, without their data."""

from collections.abc import Sequence
from math import prod
from typing import Literal, NamedTuple

from pretune.schema.dtypes import itemsize

Shape = tuple[int, ...]
LAYOUTS = ("channels_first", "channels_last")
MOST_IN_32_BITS = 2**31 - 1


class Operand(NamedTuple):
    """One pointer that a problem takes. Strides count elements."""

    name: str
    dtype: str
    shape: Shape
    strides: Shape
    role: Literal["in", "out", "inout"] = "in"

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        return self.span * itemsize(self.dtype)

    def laid_out_as(self, strides: Sequence[int]) -> bool:
        """Whether these strides address the same memory. Those of size-1 axes never matter."""
        return all(n == 1 or ours == theirs for n, ours, theirs in zip(self.shape, self.strides, strides, strict=True))


def is_apart(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each axis steps over all those inside it, so that no two elements share an address."""
    span = 1
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if extent > 1 and stride < span:
            return False
        span += (extent - 1) * stride
    return True


def packed_strides(shape: Sequence[int]) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def layout_strides(shape: Sequence[int], layout: str) -> Shape:
    """Strides of a dense [N, C, *spatial] tensor."""
    if layout == "channels_first":
        return packed_strides(shape)
    batch, *spatial, channel = packed_strides((shape[0], *shape[2:], shape[1]))
    return (batch, channel, *spatial)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def by(sizes: Sequence[object]) -> str:
    return "x".join(map(str, sizes))


def window_words(padding: Sequence[tuple[int, int]], **steps: Shape) -> list[str]:
    """Such as s2 and p1x0+1. Steps of 1 and paddings of 0 are left out."""
    pads = [str(before) if before == after else f"{before}+{after}" for before, after in padding]
    named: dict[str, Sequence[object]] = {**steps, "p": pads}
    return [
        label + by(values[:1] if len(set(values)) == 1 else values)
        for label, values in named.items()
        if set(values) not in ({1}, {"0"})
    ]
