"""Which elements of the source each result of a tile is made of, in any direction."""

from itertools import product
from typing import NamedTuple

from pretune.backends.triton.source import Buffer
from pretune.ops.conv.kernels.geometry import window
from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import Shape


class Axis(NamedTuple):
    """A tile along one axis."""

    step: int  # in the source, from one tile to the next
    window: list[int]  # the elements of the source that it reads, counted from there
    terms: list[list[int | None]]  # for each of its places and each tap, which of those


def tiled(problem: Conv) -> Shape:
    return problem.input if problem.direction == "backward_data" else problem.output


def axes_of(problem: Conv, tiles: Shape) -> list[Axis]:
    is_backward, axes = problem.direction == "backward_data", list[Axis]()
    for tile, taps, stride, gap, pad in zip(tiles, *window(problem).values(), strict=True):
        if not axes and tile == 1:  # the kernel's loop finds each layer
            axes.append(Axis(1 if is_backward else stride, [0], [[0]]))
            continue
        reach = [
            [
                divmod(place + pad - tap * gap, stride) if is_backward else (place * stride + tap * gap - pad, 0)
                for tap in range(taps)
            ]
            for place in range(tile)
        ]
        read = sorted({at for row in reach for at, between in row if not between})
        terms = [[None if between else read.index(at) for at, between in row] for row in reach]
        axes.append(Axis(tile // stride if is_backward else tile * stride, read, terms))
    return axes


def terms_of(axes: list[Axis]) -> list[int]:
    """For each place of the tile and each tap, an element of the window, or -1."""
    _, high, wide = (len(axis.window) for axis in axes)
    return [
        -1 if d is None or h is None or w is None else (d * high + h) * wide + w
        for rows in product(*(axis.terms for axis in axes))
        for d, h, w in product(*rows)
    ]


def one_load_wide(buffer: Buffer, lanes: int) -> Buffer:
    """Told of more alignment, Triton would load wider vectors, and spread a lane's columns over several threads."""
    return buffer._replace(alignment=min(buffer.alignment, lanes * itemsize(buffer.dtype)))
