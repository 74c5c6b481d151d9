"""Pooling with a tile of the result in each thread's registers, for windows small enough to unroll."""

from itertools import product
from math import prod
from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.source import widest
from pretune.backends.program import ProgramSource
from pretune.backends.triton.planes import THREADS, WARPS, per_axis
from pretune.backends.triton.source import Constant, Multiple, arguments_of, divisor, is_wide, triton_kernel
from pretune.schema.dtypes import itemsize
from pretune.schema.pool import Pool
from pretune.schema.tensor import ceil_div

_MOST_REGISTERS = 160
_MOST_PAIRS = 6000  # of a source and a target in a tile
_MOST_UNROLLED = 128  # pairs that meet. Triton's time for compiling grows with their square
_ENOUGH_THREADS = 1 << 17
_VECTOR_BYTES = 16
_MOVE, _CROWDING_REGISTERS = 8, 48  # they order the tiles, so that one near the best runs on a miss


class PoolAxis(NamedTuple):
    size: int
    outputs: int
    window: int
    stride: int
    before: int
    after: int

    def sources_met(self, result: int, *, backward: bool) -> tuple[int, int]:
        """The first, and the one after the last."""
        if backward:
            return (result + self.before - self.window) // self.stride + 1, (result + self.before) // self.stride + 1
        return result * self.stride - self.before, result * self.stride - self.before + self.window


def geometry(problem: Pool) -> tuple[int, list[PoolAxis], int]:
    """The tensors as [outer, depth, height, width, channels]. Channels first, the channels are part of the outer."""
    batch, channels = problem.input[:2]
    given = zip(problem.input[2:], problem.output[2:], problem.window, problem.stride, problem.padding, strict=True)
    axes = [PoolAxis(1, 1, 1, 1, 0, 0)] * (3 - len(problem.window)) + [
        PoolAxis._make((*axis[:4], *axis[4])) for axis in given
    ]
    return (batch, axes, channels) if problem.layout == "channels_last" else (batch * channels, axes, 1)


class Config(NamedTuple):
    lanes: int  # neighbouring channels that a thread takes
    tile_h: int  # in outputs. Backward, a tile has that many strides of x
    tile_w: int


def configs(problem: Pool) -> list[Config]:
    if problem.size:
        return []
    _, (_, height, width), channels = geometry(problem)
    together = widest(problem.alignment // itemsize(problem.dtype), channels)
    costs = {}
    for lanes, tile_h, tile_w in product((1, 2, 4, 8), (1, 2, 4), (1, 2, 4, 8)):
        fits = together % lanes == 0 and tile_h <= height.outputs and tile_w <= width.outputs
        if fits and (cost := _Tiling(problem, lanes, tile_h, tile_w).cost()):
            costs[Config(lanes, tile_h, tile_w)] = cost
    return sorted(costs, key=costs.__getitem__)


def source(problem: Pool, config: Config) -> ProgramSource:
    tiling, given, read, made = _Tiling(problem, *config), arguments_of(problem), problem.sources[0], problem.result
    axes, channels, threads = tiling.axes, geometry(problem)[2], prod(tiling.loops)
    for name, axis, tile in zip("DHW", axes, tiling.tiles, strict=True):
        given[f"MEETS_{name}"] = [it for at in range(tile) for it in axis.sources_met(at, backward=tiling.backward)]
    for name, (*others, width), run in (
        ("sources", read.shape[2:], tiling.load_run),
        ("results", made.shape[2:], tiling.store_run),
    ):
        given[name] = tuple(per_axis("d h w", (*others, Multiple(width, run))).values())
    limits = [pad * problem.count_padding for axis in axes for pad in (axis.before, axis.after)]
    is_cut_short = problem.ceil or (not problem.count_padding and any(map(any, problem.padding)))
    reach = channels * prod(axis.size + 8 * axis.stride + axis.window for axis in axes)
    wide, rank = is_wide(2 * max(read.size, made.size, reach)), len(problem.window)
    given |= {
        "source": given[read.name],
        "result": given[made.name],
        "threads": threads,
        "tiles": (*[(Constant(1),)] * (3 - rank), *(divisor(each, wide=wide) for each in tiling.loops[4 - rank : 4])),
        "UNROLL": prod(tiling.spans[:2]) if prod(config[1:]) * prod(problem.window) <= _MOST_UNROLLED else 1,
        "BACKWARD": tiling.backward,
        "WINDOW": [axis.window for axis in axes],
        "STRIDE": [axis.stride for axis in axes],
        "PAD": [axis.before for axis in axes],
        "LIMITS": limits if is_cut_short and problem.mode == "average" else None,
        "TILE": tiling.tiles,
        "STEP": tiling.steps,
        "LOAD_RUN": tiling.load_run,
        "STORE_RUN": tiling.store_run,
        "LANES": config.lanes,
        "CHANNELS": channels,
        "THREADS": THREADS,
        "WIDE": wide,
    }
    return ProgramSource((triton_kernel(__package__, "pool", ceil_div(threads, THREADS), WARPS, given),))


class _Tiling:
    def __init__(self, problem: Pool, lanes: int, tile_h: int, tile_w: int) -> None:
        self.problem, self.lanes, self.backward = problem, lanes, problem.direction == "backward"
        outer, self.axes, channels = geometry(problem)
        outputs = [1, tile_h, tile_w]
        in_x = [count * axis.stride for count, axis in zip(outputs, self.axes, strict=True)]
        self.tiles, self.steps = (in_x, outputs) if self.backward else (outputs, in_x)
        targets = [axis.size if self.backward else axis.outputs for axis in self.axes]
        self.loops = (outer, *map(ceil_div, targets, self.tiles), channels // lanes)
        self.spans = [
            axis.sources_met(tile - 1, backward=self.backward)[1] - axis.sources_met(0, backward=self.backward)[0]
            for tile, axis in zip(self.tiles, self.axes, strict=True)
        ]
        pixels, width = problem.alignment // itemsize(problem.dtype) if channels == 1 else 1, self.axes[2]
        self.load_run = widest(pixels, self.steps[2], width.outputs if self.backward else width.size)
        self.store_run = widest(pixels, self.tiles[2], targets[2])
        self._in_a_row = channels == 1

    def cost(self) -> float | None:
        """Instructions issued, roughly, or None if the tile is too large. Too few threads leave the GPU idle, and
        many registers leave too few of them waiting for memory at once."""
        size, lanes, has_indices = itemsize(self.problem.dtype), self.lanes, self.problem.mode == "max"
        targets, sources = lanes * prod(self.tiles), lanes * prod(self.spans)
        words = max(1, size // 4)
        registers = targets * (words + (has_indices and not self.backward)) + lanes * self.spans[2] * (
            words + has_indices
        )
        if registers > _MOST_REGISTERS or sources * prod(self.tiles) > _MOST_PAIRS:
            return None
        load_pitch = self.tiles[2] / self.axes[2].stride if self.backward else self.tiles[2] * self.axes[2].stride
        moves = sum(
            self._moves(sources, self.load_run, load_pitch, width)
            for width in [size] + [8] * (has_indices and self.backward)
        ) + sum(
            2 * self._moves(targets, self.store_run, self.tiles[2], width)
            for width in [size] + [8] * (has_indices and not self.backward)
        )
        return (
            max(prod(self.loops), _ENOUGH_THREADS)
            * (40 + sources + _MOVE * moves)
            * (1 + registers / _CROWDING_REGISTERS)
        )

    def _moves(self, elements: int, run: int, pitch: float, size: int) -> float:
        """Loads or stores, each weighed by the 128-byte lines that a warp's touches."""
        piece = min(_VECTOR_BYTES, run * self.lanes * size)
        apart = (pitch if self._in_a_row else self.lanes) * size
        return elements * size / piece * max(1, apart / 4)


KERNEL = OwnKernel("pool", configs, source, is_default=True)
