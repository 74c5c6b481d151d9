"""What most rewrites share: copy operands into an inner problem's form, run it, and copy its results back."""

from collections.abc import Iterator, Mapping, Sequence
from math import gcd, prod
from typing import NamedTuple

from pretune.backends.steps import Access, Call, Copy, Recipe, at, counters
from pretune.schema.dtypes import itemsize
from pretune.schema.problem import Problem
from pretune.schema.tensor import Operand, Shape, round_up

Variants = Iterator[dict[str, int]]
VECTOR_BYTES = 16  # the libraries' fast kernels load this much at once
MOST_SCRATCH = 216 << 20  # with a library's own workspace, within the default limit


class Nesting(NamedTuple):
    """Which rewrites a search tries inside this one, where a library also runs the inner problem. A second rewrite
    copies again, so by default none."""

    at_once: bool = False  # the inner problem gets all that it would get on its own
    later: bool = False  # as moves, since this rewrite copies little or nothing
    makes_room_for: str | None = None  # start with this one alone, wherever it applies


class IndexMap(NamedTuple):
    """Which element of an inner operand is which of an outer one. The loops cover all of whichever is written."""

    extents: Shape
    outer: Access
    inner: Access


def per_vector(dtype: str) -> int:
    return VECTOR_BYTES // itemsize(dtype)


def by_name(problem: Problem) -> dict[str, Operand]:
    return {operand.name: operand for operand in problem.operands()}


def same_indices(outer: Operand, inner: Operand) -> IndexMap:
    """IndexMap elements of equal index. The inner operand may be larger, and is then padded with zeros."""
    extents = tuple(extent if stride else 1 for extent, stride in zip(inner.shape, inner.strides, strict=True))
    indices = counters(extents)
    return IndexMap(extents, at(outer, *indices), at(inner, *indices))


def least_padding(extents: Sequence[int], multiple: int, among: Sequence[int]) -> Shape:
    """Grow one of the extents `among`, as little as can be, so that the product is a multiple of `multiple`."""

    def grown(axis: int) -> Shape:
        others = prod(extents) // extents[axis]
        return (*extents[:axis], round_up(extents[axis], multiple // gcd(multiple, others)), *extents[axis + 1 :])

    return min(map(grown, among), key=prod)


def staged(problem: Problem, inner: Problem, links: Mapping[str, IndexMap] | None = None) -> Recipe:
    """Run `inner` in place of `problem`. Operands with no link go by name and index. Nothing is copied in vain."""
    before, after, scratch, buffers = [], [], [], []
    outers = by_name(problem)
    for operand in inner.operands():
        link = (links or {}).get(operand.name) or same_indices(outers[operand.name], operand)
        if problem.alignment >= inner.alignment and _same_memory(link):
            buffers.append(link.outer.buffer)
            continue
        name = f"inner {operand.name}"
        staging = link.inner._replace(buffer=name)
        span = 1 + sum((axis.extent - 1) * axis.stride for axis in staging.axes)
        scratch.append(Operand(name, operand.dtype, (max(span, operand.span),), (1,)))
        buffers.append(name)
        if operand.role != "out":
            before.append(Copy(link.extents, link.outer, staging, problem.alignment, VECTOR_BYTES))
        if operand.role != "in":
            after.append(Copy(link.extents, staging, link.outer, VECTOR_BYTES, problem.alignment))
    return Recipe((*before, Call(inner, tuple(buffers), (0,) * len(buffers)), *after), tuple(scratch))


def _same_memory(link: IndexMap) -> bool:
    outer, inner = link.outer.offset(), link.inner.offset()
    steps = zip(link.extents, outer.weights, inner.weights, strict=True)
    padded = link.outer.bounds(link.extents) or link.inner.bounds(link.extents)
    return not padded and outer.shift == inner.shift and all(extent == 1 or a == b for extent, a, b in steps)
