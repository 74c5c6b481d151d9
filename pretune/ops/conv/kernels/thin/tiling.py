"""What the two tensor-core kernels for convolutions of few channels share. All their sizes are arguments."""

from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

from msgspec.structs import replace

from pretune.backends.kernels.occupancy import HOPPER_SMS, blocks_by_registers, parts_of_a_slice
from pretune.backends.kernels.source import assemble
from pretune.backends.program import Argument, Kernel
from pretune.ops.conv.kernels.geometry import sizes_argument, solid, window
from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import ceil_div

THREADS = 128
_LANES = (32, 16, 8, 64, 128)  # threads to a row of the input, the best first
_MMA = {
    "f16": "m16n8k16.row.col.f32.f16.f16.f32",
    "bf16": "m16n8k16.row.col.f32.bf16.bf16.f32",
    "tf32": "m16n8k8.row.col.f32.tf32.tf32.f32",
}
_SHARED_BYTES, _MOST_RESIDENT = 224 << 10, 6  # of an SM
_MOST_PAIRS = 2048  # of a group's channels and filters; more fill the libraries' tiles
_LARGEST_SAMPLE = 1 << 30  # so that offsets within one fit 32 bits


def takes(problem: Conv, most_channels: int) -> bool:
    """In a group. Depthwise convolutions have kernels of their own."""
    if problem.dtype not in _MMA or problem.accumulate or problem.sm_count or problem.weight[1] > most_channels:
        return False
    padded = (size + sum(pad) for size, pad in zip(problem.input[2:], problem.padding, strict=True))
    sizes = problem.input[1] * prod(padded), prod(problem.output[1:]), prod(problem.output) // problem.output[1]
    pairs = prod(problem.weight[:2]) // problem.groups
    return 1 < pairs <= _MOST_PAIRS and max(*sizes, prod(problem.weight)) < _LARGEST_SAMPLE


class ThinTiling(NamedTuple):
    """A block's channels and filters, a tile's pixels, and the input under it as shared memory holds it."""

    problem: Conv
    channels: int
    filters: int
    tile_h: int
    tile_w: int

    @property
    def is_last(self) -> bool:
        return self.problem.layout == "channels_last"

    @property
    def elements(self) -> int:
        return self.channels * prod(self.problem.weight[2:])

    @property
    def slices(self) -> int:
        (filters, channels, *_), groups = self.problem.weight, self.problem.groups
        return groups * channels // self.channels * ceil_div(filters // groups, self.filters)

    def parts(self, resident: int) -> int:
        return parts_of_a_slice(_tiles(self.problem, self.tile_h, self.tile_w), self.slices, resident)

    @property
    def held(self) -> int:
        """Elements of the input that a thread stages."""
        return self._held(self._staging())

    @property
    def staged_bytes(self) -> int:
        staging = self._staging()
        return staging["ROWS"] * staging["PITCH"] * itemsize(self.problem.dtype)

    def residents(self, registers: int, shared_bytes: int) -> list[int]:
        """How many blocks to give an SM: as many as fit, and one fewer. `registers` are a thread's for its data."""
        most = min(blocks_by_registers(THREADS, registers), _SHARED_BYTES // (shared_bytes + 1024), _MOST_RESIDENT)
        return [count for count in (most, most - 1) if count > 0]

    def kernel(
        self, templates: str, resident: int, more: dict[str, object], given: tuple[Argument, ...], shared: int
    ) -> Kernel:
        problem = self.problem
        definitions: dict[str, object] = {
            "ELEMENT": problem.result.dtype,
            "MMA": f'"{_MMA[problem.dtype]}"',
            "LAST": self.is_last,
            "GROUPS": problem.groups,
            "GROUP_CHANNELS": problem.weight[1],
            "GROUP_FILTERS": problem.weight[0] // problem.groups,
            "RESIDENT": resident,
            "THREADS": THREADS,
        }
        definitions |= {field.upper(): getattr(self, field) for field in self._fields[1:]}
        for field, values in window(problem).items():
            definitions |= {f"{field}_{axis}": value for axis, value in zip("DHW", values, strict=True)}
        text = assemble(__package__, f"thin_tile {templates}", definitions | self._staging() | more, largest=0)
        arguments, blocks = (sizes_argument(problem), *given), self.parts(resident) * self.slices
        return Kernel(text, f"pretune_{templates.split()[-1]}", arguments, blocks, THREADS, shared)

    def _staging(self) -> dict[str, int]:
        problem = self.problem
        taps, steps, gaps = (solid(each, 1) for each in (problem.weight[2:], problem.stride, problem.dilation))
        height, width = (
            (tile - 1) * steps[axis] + (taps[axis] - 1) * gaps[axis] + 1
            for axis, tile in ((1, self.tile_h), (2, self.tile_w))
        )
        run = self.channels if self.is_last else 1
        sizes = {"SPAN_H": height, "ROWS": self.channels // run * taps[0] * height, "ROW": width * run}
        lanes = min(_LANES, key=lambda count: self._held(sizes | {"LANES": count}))
        pitch, size = ceil_div(sizes["ROW"], lanes) * lanes, itemsize(problem.dtype)
        return sizes | {"LANES": lanes, "PITCH": pitch if pitch * size % 128 else pitch + 32 // size}  # for the banks

    def _held(self, staging: dict[str, int]) -> int:
        lanes = staging["LANES"]
        return ceil_div(staging["ROWS"], THREADS // lanes) * ceil_div(staging["ROW"], lanes)


class Estimate(NamedTuple):
    """A configuration's work, in an SM's cycles, as far as it does not depend on the input's size."""

    config: Any
    slices: int
    per_tile: float
    per_block: float


def likeliest_first(problem: Conv, estimates_of: Callable[[Conv], list[Estimate]]) -> list[Any]:
    """By the busiest SM's cycles. A range asks at each new size, so `estimates_of` gets one problem for all of them."""
    tiles_of = cache(partial(_tiles, problem))

    def cycles(estimate: Estimate) -> float:
        tiles, resident = tiles_of(estimate.config.tile_h, estimate.config.tile_w), estimate.config.resident
        parts = parts_of_a_slice(tiles, estimate.slices, resident)
        blocks = ceil_div(parts * estimate.slices, HOPPER_SMS)
        waiting = 2 / min(blocks, resident)  # few warps leave its units idle
        return blocks * (ceil_div(tiles, parts) * estimate.per_tile + estimate.per_block) * (1 + waiting)

    _, sizes = next(problem.stand_ins())
    return [estimate.config for estimate in sorted(estimates_of(replace(problem, **sizes)), key=cycles)]


def filter_counts(problem: Conv, least: int) -> list[int]:
    """For a block: as many as hold a group's, up to 64, and half as many."""
    fitting = min(64, max(least, 1 << (problem.weight[0] // problem.groups - 1).bit_length()))
    return [count for count in (fitting, fitting // 2) if count >= least]


def tile_shapes(problem: Conv, pixels: int) -> list[tuple[int, int]]:
    widths = (16, 32, 64) if len(problem.stride) > 1 else ()
    return [(pixels // width, width) for width in widths if width < pixels] + [(1, pixels)]


def _tiles(problem: Conv, tile_h: int, tile_w: int) -> int:
    depth, height, width = solid(problem.output[2:], 1)
    return problem.input[0] * depth * ceil_div(height, tile_h) * ceil_div(width, tile_w)
