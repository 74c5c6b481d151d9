"""Depthwise filter gradients, channels last, of filters too large for one thread's registers to hold well."""

from itertools import product
from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.occupancy import HOPPER_SMS, blocks_by_registers
from pretune.backends.kernels.source import SizedSource, widest
from pretune.backends.program import ProgramSource, pointers
from pretune.ops.conv.kernels.depthwise.forward import IMAGE, geometry, is_depthwise
from pretune.ops.conv.kernels.ending import then_summed
from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import ceil_div

_BLOCKS = (528, 792, 396, 1056, 264)  # a few for each of Hopper's SMs: each costs one more set of partial sums
_LEAST_ROWS = 4
_MOST_THREADS, _MOST_REGISTERS, _MOST_SHARED_BYTES = 256, 180, 48 << 10
_SIZES = f"BATCH ROWS_PER_PART {IMAGE}"


class Config(NamedTuple):
    blocks: int
    across: int  # threads along the channels
    lanes: int  # neighbouring channels that a thread takes
    tile_w: int


def configs(problem: Conv) -> list[Config]:
    if not is_depthwise(problem) or problem.direction != "backward_filter" or problem.layout != "channels_last":
        return []
    if len(problem.stride) != 2 or problem.weight[2] < _LEAST_ROWS:
        return []
    (taps_h, taps_w), width = problem.weight[2:], problem.output[-1]
    together, costs = widest(problem.alignment // itemsize(problem.dtype), problem.groups), {}
    for across, lanes, tile_w in product((32, 16, 8), (2, 4, 1), (7, 8, 14, 16, 28)):
        span_w = (tile_w - 1) * problem.stride[-1] + (taps_w - 1) * problem.dilation[-1] + 1
        fits = across * taps_h <= _MOST_THREADS and 4 * across * lanes * taps_h * taps_w <= _MOST_SHARED_BYTES
        if fits and together % lanes == 0 and lanes * taps_w + (span_w + tile_w) * lanes <= _MOST_REGISTERS:
            warps = ceil_div(problem.groups, across * lanes) * ceil_div(across * taps_h, 32)
            per_tile = lanes * tile_w * taps_w + (span_w + tile_w) * (lanes + 3) + 10
            costs[across, lanes, tile_w] = warps * ceil_div(width, tile_w) * per_tile
    shapes = sorted(costs, key=costs.__getitem__)
    return [Config(blocks, *shape) for blocks in _BLOCKS for shape in shapes]


def source(problem: Conv, config: Config) -> ProgramSource:
    blocks, across, lanes, tile_w = config
    rows, slices = problem.input[0] * problem.output[2], ceil_div(problem.groups, across * lanes)
    per_part = ceil_div(rows, max(1, blocks // slices))
    parts = ceil_div(rows, per_part)
    threads = across * problem.weight[2]
    fit = blocks_by_registers(threads, lanes * problem.weight[3])
    definitions = geometry(problem, lanes, 1, tile_w) | {
        "BATCH": problem.input[0],
        "CHANNELS": problem.groups,
        "ROWS_PER_PART": per_part,
        "ACROSS": across,
        "RESIDENT": max(1, min(blocks // HOPPER_SMS, fit)),  # untold, the compiler keeps few loads under way
        "IS_BF16": problem.dtype == "bf16",
    }
    largest = 2 * max(parts * problem.result.size, *(operand.span for operand in problem.operands()))
    text = SizedSource(__package__, "depthwise_tall_filter", definitions, _SIZES, largest)
    first = text.kernel("pretune_depthwise_tall_filter", pointers(3), parts * slices, threads)
    return then_summed(problem, first, parts)


KERNEL = OwnKernel("depthwise_tall_filter", configs, source)
