"""Depthwise filter gradients, channels last, of filters too large for one thread's registers to hold well."""

from itertools import product

from pretune.backends.kernels.conv_ending import partial_sums, then_summed
from pretune.backends.kernels.depthwise import geometry, is_depthwise
from pretune.backends.kernels.occupancy import HOPPER_SMS, blocks_by_registers
from pretune.backends.kernels.source import assemble, blocks_for, widest
from pretune.backends.program import Kernel, ProgramSource, pointers
from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize

_BLOCKS = (528, 792, 396, 1056, 264)  # a few for each of Hopper's SMs: each costs one more set of partial sums
_LEAST_ROWS = 4
_MOST_THREADS, _MOST_REGISTERS, _MOST_SHARED_BYTES = 256, 180, 48 << 10


def variants(problem: Conv) -> list[dict[str, int]]:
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
            warps = blocks_for(problem.groups, across * lanes) * blocks_for(across * taps_h, 32)
            per_tile = lanes * tile_w * taps_w + (span_w + tile_w) * (lanes + 3) + 10
            costs[across, lanes, tile_w] = warps * blocks_for(width, tile_w) * per_tile
    shapes, names = sorted(costs, key=costs.__getitem__), ("blocks", "across", "lanes", "tile_w")
    return [dict(zip(names, (blocks, *shape), strict=True)) for blocks in _BLOCKS for shape in shapes]


def source(problem: Conv, blocks: int, across: int, lanes: int, tile_w: int) -> ProgramSource:
    rows, slices = problem.input[0] * problem.output[2], blocks_for(problem.groups, across * lanes)
    per_part = blocks_for(rows, max(1, blocks // slices))
    partial = partial_sums(problem, blocks_for(rows, per_part))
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
    largest = 2 * max(operand.span for operand in (*problem.operands(), partial))
    text = assemble("depthwise_tall_filter", definitions, largest=largest)
    first = Kernel(text, "pretune_depthwise_tall_filter", pointers(3), partial.shape[1] * slices, threads)
    return then_summed(problem, first, partial)
