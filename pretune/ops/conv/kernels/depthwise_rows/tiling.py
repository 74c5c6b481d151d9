"""How the channels-first depthwise kernels tile a plane, and which loads their rows allow."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from pretune.backends.kernels.source import widest
from pretune.ops.conv.kernels.depthwise.forward import is_depthwise, planar
from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import ceil_div

PLANES = "SOURCE_HEIGHT SOURCE_WIDTH TARGET_HEIGHT TARGET_WIDTH TILES_DOWN TILES_ACROSS"
MOST_TAPS = 4096
_MOST_UNROLLED_TAPS, _MOST_PRODUCTS, _MOST_SUMS = 52, 1600, 64
_MOST_INPUTS = (24, 56)  # rows, and elements of each, under one tile and one block of taps
_ENOUGH_THREADS = 1 << 17


class TileConfig(NamedTuple):
    tile_h: int
    tile_w: int
    shifted: int  # see Tiling


class TiledAxis(NamedTuple):
    """Output i takes tap t from input (i * step + t * dilation - pad) / divisor, where that is whole."""

    source: int
    target: int
    taps: int
    step: int
    dilation: int
    pad: int
    divisor: int
    tile: int
    block: int = 0  # of taps, which are unrolled together

    @property
    def tiles(self) -> int:
        return ceil_div(self.target, self.tile)

    @property
    def blocks(self) -> int:
        return ceil_div(self.taps, self.block)

    @property
    def span(self) -> int:
        return ((self.tile - 1) * self.step + (self.block - 1) * self.dilation) // self.divisor + 1


class Tiling(NamedTuple):
    problem: Conv
    down: TiledAxis
    across: TiledAxis
    shifted: int  # rows that allow no whole vectors are read in vectors all the same, and shifted into place

    @classmethod
    def of(cls, problem: Conv, tile_h: int, tile_w: int, shifted: int) -> "Tiling":
        down, across = _axis(problem, 0, tile_h), _axis(problem, 1, tile_w)
        sizes = (across.taps, *(count * across.divisor for count in (32, 16, 8, 4, 2, 1)))
        across = _blocked(across, sizes, _MOST_UNROLLED_TAPS, _MOST_INPUTS[1])
        down = _blocked(down, (down.taps, down.divisor), _MOST_UNROLLED_TAPS // across.block, _MOST_INPUTS[0])
        return cls(problem, down, across, shifted)

    @property
    def sums(self) -> int:
        return self.down.tile * self.across.tile

    @property
    def products(self) -> int:
        """In one block of taps."""
        return self.sums * self.down.block * self.across.block // (self.down.divisor * self.across.divisor)

    @property
    def vector(self) -> int:
        return widest(16 // itemsize(self.problem.dtype), self.across.tile)

    @property
    def source_aligned(self) -> int:
        axis = self.across
        moves = (axis.tile * axis.step, axis.block * axis.dilation * (axis.blocks > 1))
        return self._aligned(axis.source, *(move // axis.divisor for move in moves))

    @property
    def target_aligned(self) -> int:
        return self._aligned(self.across.target, self.across.tile)

    def cost(self) -> float:
        """Instructions issued, roughly. Too few threads leave the GPU idle, and too many registers leave it waiting."""
        down, across, size = self.down, self.across, itemsize(self.problem.dtype)
        threads = self.problem.input[0] * self.problem.groups * down.tiles * across.tiles
        spread = 2 + min(32, across.tile * across.step * size / 4)  # what a warp's access costs the cache

        def reading(span: int, aligned: int) -> float:
            return span * (1 + 2 * self.shifted * (aligned * size < 16)) + spread * (
                span / aligned + 1 if self.shifted == 0 else span * size / 16 + 2
            )

        block = self.products + 3 * down.block * across.block + down.span * reading(across.span, self.source_aligned)
        each = 60 + down.blocks * across.blocks * block + down.tile * reading(across.tile, self.target_aligned)
        return max(threads, _ENOUGH_THREADS) * each * (1 + self.sums / 128)

    def definitions(self) -> dict[str, object]:
        definitions: dict[str, object] = {
            f"{name.upper()}_{letter}": f"({getattr(axis, name)})"
            for letter, axis in (("H", self.down), ("W", self.across))
            for name in ("taps", "step", "dilation", "pad", "divisor", "tile", "block")
        }
        return definitions | {
            "ELEMENT": self.problem.result.dtype,
            "CHANNELS": self.problem.groups,
            "SOURCE_HEIGHT": self.down.source,
            "SOURCE_WIDTH": self.across.source,
            "TARGET_HEIGHT": self.down.target,
            "TARGET_WIDTH": self.across.target,
            "TILES_DOWN": lambda sizes: sizes.unsigned(self.down.tiles),
            "TILES_ACROSS": lambda sizes: sizes.unsigned(self.across.tiles),
            "ONE_ROW": len(self.problem.stride) == 1,
        }

    @property
    def largest(self) -> int:
        """A tile may hang over its plane, and a block of taps over the filter."""
        reaches = [
            (a.target + a.tile) * a.step + 2 * a.taps * a.dilation + abs(a.pad) for a in (self.down, self.across)
        ]
        return (
            2 * max(operand.span for operand in self.problem.operands()) + reaches[0] * self.across.source + reaches[1]
        )

    def _aligned(self, *multiples: int) -> int:
        return widest(self.problem.alignment // itemsize(self.problem.dtype), *multiples)


def tilings(problem: Conv) -> list[TileConfig]:
    """The likeliest first."""
    planes = problem.layout == "channels_first" or problem.groups == 1
    if not (is_depthwise(problem) and planes):
        return []
    costs = {TileConfig(each.down.tile, each.across.tile, each.shifted): each.cost() for each in _fitting(problem)}
    return sorted(costs, key=costs.__getitem__)


def _fitting(problem: Conv) -> Iterator[Tiling]:
    divisors = [_axis(problem, axis, 1).divisor for axis in (0, 1)]
    heights = (1,) if len(problem.stride) == 1 else (1, 2, 4, 7, 8)
    for rows, columns, shifted in product(heights, (1, 2, 4, 8, 16), (0, 1)):
        each = Tiling.of(problem, rows * divisors[0], columns * divisors[1], shifted)
        spans = zip((each.down.span, each.across.span), _MOST_INPUTS, strict=True)
        small = each.sums <= _MOST_SUMS and each.products <= _MOST_PRODUCTS and all(a <= b for a, b in spans)
        if small and each.down.taps * each.across.taps <= MOST_TAPS and (not shifted or each.across.tile >= 4):
            yield each


def _axis(problem: Conv, axis: int, tile: int) -> TiledAxis:
    named = (problem.input[2:], problem.output[2:], problem.weight[2:], problem.stride, problem.dilation)
    x, y, taps, stride, dilation = (planar(values, 1)[axis] for values in named)
    pad = planar(tuple(before for before, _ in problem.padding), 0)[axis]
    if problem.direction == "backward_data":
        return TiledAxis(y, x, taps, 1, dilation, (taps - 1) * dilation - pad, stride, tile)
    return TiledAxis(x, y, taps, stride, dilation, pad, 1, tile)


def _blocked(axis: TiledAxis, sizes: tuple[int, ...], most_taps: int, most_span: int) -> TiledAxis:
    """With the first of these blocks that fits, or the last."""
    blocked = [axis._replace(block=min(size, axis.taps)) for size in sizes]
    return next((each for each in blocked if each.block <= most_taps and each.span <= most_span), blocked[-1])
