"""Move blocks of pixels into the channels, so that a thin or strided convolution becomes a deep one of stride 1.

A block is one stride on each axis. Along the last axis there are two more choices: `fold` computes that many
neighbouring outputs as one pixel's channels, and `unroll` widens the blocks until they overlap and each holds a
whole filter row.
"""

from itertools import product
from math import prod
from operator import mul

from msgspec.structs import replace

from pretune.backends.staging import (
    VECTOR_BYTES,
    IndexMap,
    Variants,
    by_name,
    least_padding,
    per_vector,
    staged,
)
from pretune.backends.steps import Index, Recipe, at, counters, flatten
from pretune.ops.conv.kernels.repair import Repair
from pretune.schema.conv import Conv
from pretune.schema.tensor import Operand, packed_strides

_THIN_VECTORS = 4  # an input with no more vectors of channels than this starves the tensor cores
_CHOICES = tuple(product((1, 2, 4, 8, 16), (0, 1), (1, 4)))  # fold, unroll and vectors
_MOST_VECTORS = 16
_MOST_EXTRA_WORK = 3.0


def is_valid(problem: Conv, fold: int, unroll: int, vectors: int) -> bool:
    if problem.groups > 1 or set(problem.dilation) != {1} or (fold, unroll, vectors) not in _CHOICES:
        return False
    # Folding a filter gradient, or unrolling a data gradient, would leave rounded partial sums to be added up.
    if problem.direction == "backward_data":
        return not (unroll or problem.fused or problem.accumulate)
    return not problem.accumulate if problem.direction == "forward" else fold == 1


def variants(problem: Conv) -> Variants:
    vector = per_vector(problem.dtype)
    if problem.input[1] > _THIN_VECTORS * vector or problem.weight[-1] == 1:
        return
    padded_work = problem.flops * prod(max(1, 2 * vector / channels) for channels in problem.weight[:2])
    seen = {problem}
    for fold, unroll, vectors in (choice for choice in _CHOICES if is_valid(problem, *choice)):
        inner = _Blocks(problem, fold, unroll, vectors).inner
        deep = vector <= inner.input[1] <= _MOST_VECTORS * vector and fold <= problem.output[-1]
        if deep and inner not in seen and inner.flops <= _MOST_EXTRA_WORK * padded_work:
            seen.add(inner)
            yield {"fold": fold, "unroll": unroll, "vectors": vectors}


def recipe(problem: Conv, fold: int, unroll: int, vectors: int) -> Recipe:
    blocks = _Blocks(problem, fold, unroll, vectors)
    links = {"x": blocks.x_written() if problem.direction == "backward_data" else blocks.x_read(), "w": blocks.w()}
    links |= {name: blocks.like_y(name) for name in ("y", "residual") if name in by_name(problem)}
    moved = staged(problem, blocks.inner, links | ({"bias": blocks.bias()} if problem.bias else {}))
    # A filter gradient drops the taps that fill the blocks. The others multiply real pixels by their zeros.
    adds_taps = tuple(map(mul, blocks.taps, blocks.block)) != problem.weight[2:]
    return moved.then(Repair(problem)) if adds_taps and problem.direction != "backward_filter" else moved


class _Blocks:
    """An inner channel is (place in the block along the last axis, places along the others, channel), in that order."""

    def __init__(self, problem: Conv, fold: int, unroll: int, vectors: int) -> None:
        self.problem, self.fold, self.rank = problem, fold, len(problem.stride)
        self.steps = (*problem.stride[:-1], problem.stride[-1] * fold)
        # Blocks start `lead` pixels before x. Where x is written they line up with it, so that its stores stay wide.
        self.lead = [before for before, _ in problem.padding]
        if problem.direction == "backward_data":
            self.lead[:-1] = [before + -before % step for before, step in zip(self.lead[:-1], self.steps, strict=False)]
        self.skipped = [lead - before for lead, (before, _) in zip(self.lead, problem.padding, strict=True)]
        reach = [taps + skipped for taps, skipped in zip(problem.weight[2:], self.skipped, strict=True)]
        reach[-1] += (fold - 1) * problem.stride[-1]
        self.block = (*self.steps[:-1], reach[-1] if unroll else self.steps[-1])
        self.taps = tuple(-(-extent // block) for extent, block in zip(reach, self.block, strict=True))
        vector = per_vector(problem.dtype)
        channel = (self.block[-1], *self.block[:-1], problem.input[1])
        self.channel = least_padding(channel, vectors * vector, (self.rank, 0) if unroll else (self.rank,))
        self.filters = least_padding((fold, problem.weight[0]), vector, (1,))[1]
        self.pixels = (*problem.output[2:-1], -(-problem.output[-1] // fold))
        self.size = tuple(pixels + taps - 1 for pixels, taps in zip(self.pixels, self.taps, strict=True))
        self.inner = replace(
            problem,
            input=(problem.input[0], prod(self.channel), *self.size),
            weight=(fold * self.filters, prod(self.channel), *self.taps),
            stride=(),
            padding=(),
            layout="channels_last",
            alignment=VECTOR_BYTES,
        )

    def x_read(self) -> IndexMap:
        extents = (self.problem.input[0], *self.size, *self.channel)
        n, *rest = counters(extents)
        block, channel = rest[: self.rank], rest[self.rank :]
        pixel = (position - lead for position, lead in zip(self._positions(block, channel), self.lead, strict=True))
        outer = at(by_name(self.problem)["x"], n, channel[-1], *pixel).within((channel[0], self.block[-1]))
        return IndexMap(extents, outer, at(by_name(self.inner)["x"], n, flatten(channel, self.channel), *block))

    def x_written(self) -> IndexMap:
        """Along the last axis, a block's number and the place in it are neighbours in memory, and count as one."""
        batch, channels, *size = self.problem.input
        others = self.steps[:-1]
        extents = (batch, *(-(-extent // step) for extent, step in zip(size, others, strict=False)), size[-1])
        extents += (*others, channels)
        n, *rest, c = counters(extents)
        block, column, place = rest[: self.rank - 1], rest[self.rank - 1], rest[self.rank :]
        rows = (index * step + within for index, step, within in zip(block, others, place, strict=True))
        shifted = (index + lead // step for index, lead, step in zip(block, self.lead, others, strict=False))
        shape = (batch, *self.size[:-1], self.size[-1] * self.channel[0], *self.channel[1:])
        inner = Operand("x", by_name(self.inner)["x"].dtype, shape, packed_strides(shape))
        outer = at(by_name(self.problem)["x"], n, c, *rows, column)
        return IndexMap(extents, outer, at(inner, n, *shifted, column + self.lead[-1], *place, c))

    def w(self) -> IndexMap:
        extents = (self.fold, self.filters, *self.taps, *self.channel)
        j, k, *rest = counters(extents)
        block, channel = rest[: self.rank], rest[self.rank :]
        tap = [position - skip for position, skip in zip(self._positions(block, channel), self.skipped, strict=True)]
        tap[-1] -= j * self.problem.stride[-1]
        inner = at(by_name(self.inner)["w"], j * self.filters + k, flatten(channel, self.channel), *block)
        return IndexMap(extents, at(by_name(self.problem)["w"], k, channel[-1], *tap), inner)

    def like_y(self, name: str) -> IndexMap:
        extents = (self.problem.input[0], *self.pixels, self.fold, self.filters)
        n, *pixel, j, k = counters(extents)
        outer = at(by_name(self.problem)[name], n, k, *pixel[:-1], pixel[-1] * self.fold + j)
        return IndexMap(extents, outer, at(by_name(self.inner)[name], n, j * self.filters + k, *pixel))

    def bias(self) -> IndexMap:
        extents = (self.fold, self.filters)
        j, k = counters(extents)
        return IndexMap(
            extents, at(by_name(self.problem)["bias"], k), at(by_name(self.inner)["bias"], j * self.filters + k)
        )

    def _positions(self, block: list[Index], channel: list[Index]) -> list[Index]:
        places = [*channel[1:-1], channel[0]]
        return [index * step + place for index, step, place in zip(block, self.steps, places, strict=True)]
