"""What the two kernels for small filters of stride 1 share. All their sizes are arguments."""

import struct
from math import prod
from typing import NamedTuple

from pretune.backends.kernels.occupancy import parts_of_a_slice
from pretune.backends.kernels.source import assemble
from pretune.backends.program import Argument, Kernel, Scalar, pointers
from pretune.schema.conv import Conv
from pretune.schema.tensor import ceil_div

SLICE = 64  # channels or filters: one line of shared memory, and a product's rows
LINE_BYTES, MOST_LINES = 128, 227 * 8
_LEAST_CHANNELS, _MOST_TAPS = 32, 3
_LARGEST = 1 << 30  # so that offsets within a sample, and tiles' numbers, fit 32 bits


def takes(problem: Conv, most_channels: int) -> bool:
    """In a group."""
    if problem.dtype not in ("f16", "bf16") or problem.layout != "channels_last" or problem.stride != (1, 1):
        return False
    if problem.accumulate or problem.sm_count or problem.alignment < 16:
        return False
    filters, channels, *taps = problem.weight
    in_vectors = all(count % 8 == 0 and count >= _LEAST_CHANNELS for count in (filters // problem.groups, channels))
    sizes = prod(problem.input[1:]), prod(problem.output[1:]), prod(problem.output) // filters, prod(problem.weight)
    return in_vectors and channels <= most_channels and 1 < max(taps) <= _MOST_TAPS and max(sizes) < _LARGEST


class Tile(NamedTuple):
    tile_h: int
    tile_w: int


class HaloTiling(NamedTuple):
    problem: Conv
    tile_h: int
    tile_w: int

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns of the input under a tile."""
        (taps_h, taps_w), (gap_h, gap_w) = self.problem.weight[2:], self.problem.dilation
        return self.tile_h + (taps_h - 1) * gap_h, self.tile_w + (taps_w - 1) * gap_w

    @property
    def slices(self) -> int:
        (filters, channels, *_), groups = self.problem.weight, self.problem.groups
        return groups * ceil_div(filters // groups, SLICE) * ceil_div(channels, SLICE)

    @property
    def tiles(self) -> int:
        batch, _, height, width = self.problem.output
        return batch * ceil_div(height, self.tile_h) * ceil_div(width, self.tile_w)

    @property
    def parts(self) -> int:
        return parts_of_a_slice(self.tiles, self.slices)

    def kernel(self, templates: str, more: dict[str, object], threads: int, lines: int) -> Kernel:
        problem = self.problem
        definitions: dict[str, object] = {
            "ELEMENT": problem.dtype,
            "GROUPS": problem.groups,
            "GROUP_CHANNELS": problem.weight[1],
            "GROUP_FILTERS": problem.weight[0] // problem.groups,
        }
        for field, values in {
            "TILE": (self.tile_h, self.tile_w),
            "TAPS": problem.weight[2:],
            "DILATION": problem.dilation,
            "PAD": [before for before, _ in problem.padding],
        }.items():
            definitions |= {f"{field}_{axis}": value for axis, value in zip("HW", values, strict=True)}
        text, name = (
            assemble(__package__, f"wgmma halo_tile {templates}", definitions | more, largest=0),
            templates.split()[-1],
        )
        shape = Scalar(struct.pack("5i", problem.input[0], *problem.input[2:], *problem.output[2:]))
        arguments: tuple[Argument, ...] = (shape, *pointers(len(problem.operands())))
        return Kernel(text, f"pretune_{name}", arguments, self.parts * self.slices, threads, lines * LINE_BYTES)


def likeliest_first(tilings: list[HaloTiling]) -> list[Tile]:
    """By the lines that the busiest SM copies, which its products follow."""
    ordered = sorted(tilings, key=lambda each: ceil_div(each.tiles, each.parts) * prod(each.span))
    return [Tile(each.tile_h, each.tile_w) for each in ordered]
