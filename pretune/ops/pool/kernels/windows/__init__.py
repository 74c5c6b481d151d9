"""Pooling with a tile of the result in each thread's registers, for windows small enough to unroll."""

from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.sizes import Fields, counting
from pretune.backends.kernels.source import SizedSource, blocks_for, real_type, widest
from pretune.backends.program import THREADS, ProgramSource, pointers
from pretune.schema.dtypes import itemsize
from pretune.schema.pool import Pool
from pretune.schema.tensor import ceil_div

SIZES = "THREADS D_AXIS H_AXIS W_AXIS COUNTERS"
_MOST_REGISTERS = 160
_MOST_UNROLLED = 6000  # pairs of a source and a target; more takes seconds to compile
_ENOUGH_THREADS = 1 << 17
_VECTOR_BYTES = 16
_MOVE, _CROWDING_REGISTERS = 8, 48  # they order the tiles, so that one near the best runs on a miss


class PoolAxis(NamedTuple):
    """As the templates take it."""

    size: int
    outputs: int
    window: int
    stride: int
    before: int
    after: int


def geometry(problem: Pool) -> tuple[int, list[PoolAxis], int]:
    """The tensors as [outer, depth, height, width, channels]. Channels first, the channels are part of the outer."""
    batch, channels = problem.input[:2]
    given = zip(problem.input[2:], problem.output[2:], problem.window, problem.stride, problem.padding, strict=True)
    axes = [PoolAxis(1, 1, 1, 1, 0, 0)] * (3 - len(problem.window)) + [
        PoolAxis._make((*axis[:4], *axis[4])) for axis in given
    ]
    return (batch, axes, channels) if problem.layout == "channels_last" else (batch * channels, axes, 1)


def common_definitions(problem: Pool) -> dict[str, object]:
    return {
        "ELEMENT": problem.dtype,
        "REAL": real_type(problem.dtype),
        "MAXIMUM": problem.mode == "max",
        "BACKWARD": problem.direction == "backward",
        "COUNT_PADDING": problem.count_padding,
        "CHANNELS": geometry(problem)[2],
        "BLOCK": THREADS,
    }


def largest_offset(problem: Pool) -> int:
    reach = prod(axis.size + 8 * axis.stride + axis.window for axis in geometry(problem)[1])
    return 2 * max(prod(problem.input), prod(problem.output), reach * geometry(problem)[2])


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
    tiling = _Tiling(problem, *config)
    definitions = common_definitions(problem) | {
        f"{name}_AXIS": Fields(axis[:2], (*axis[2:], tile))
        for name, axis, tile in zip("DHW", tiling.axes, tiling.tiles, strict=True)
    }
    definitions |= {
        "LANES": config.lanes,
        "ALIGNMENT": problem.alignment,
        "LOAD_RUN": tiling.load_run,
        "STORE_RUN": tiling.store_run,
        "COUNTERS": partial(counting, tiling.loops, "thread"),
        "THREADS": prod(tiling.loops),
    }
    text = SizedSource(__package__, "pool", definitions, SIZES, largest_offset(problem))
    blocks = blocks_for(prod(tiling.loops))
    return ProgramSource((text.kernel("pretune_pool", pointers(len(problem.operands())), blocks),))


class _Tiling:
    def __init__(self, problem: Pool, lanes: int, tile_h: int, tile_w: int) -> None:
        self.problem, self.lanes, self.backward = problem, lanes, problem.direction == "backward"
        outer, self.axes, channels = geometry(problem)
        outputs = [1, tile_h, tile_w]
        in_x = [count * axis.stride for count, axis in zip(outputs, self.axes, strict=True)]
        self.tiles, steps = (in_x, outputs) if self.backward else (outputs, in_x)
        targets = [axis.size if self.backward else axis.outputs for axis in self.axes]
        self.loops = (outer, *map(ceil_div, targets, self.tiles), channels // lanes)
        self.spans = [
            (tile - 1 + axis.before) // axis.stride + (axis.window - 1 - axis.before) // axis.stride + 1
            if self.backward
            else (tile - 1) * axis.stride + axis.window
            for tile, axis in zip(self.tiles, self.axes, strict=True)
        ]
        pixels, width = problem.alignment // itemsize(problem.dtype) if channels == 1 else 1, self.axes[2]
        self.load_run = widest(pixels, steps[2], width.outputs if self.backward else width.size)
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
        if registers > _MOST_REGISTERS or sources * prod(self.tiles) > _MOST_UNROLLED:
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
