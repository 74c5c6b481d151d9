"""Depthwise filter gradients of one or two axes, channels last, in two passes that repeat bit for bit."""

from itertools import product
from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.source import SizedSource, widest
from pretune.backends.program import ProgramSource, pointers
from pretune.ops.conv.kernels.depthwise.forward import (
    IMAGE,
    MOST_PRODUCTS,
    MOST_REGISTERS,
    THREADS,
    geometry,
    is_depthwise,
    planar,
)
from pretune.ops.conv.kernels.ending import then_summed
from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import ceil_div

_BLOCKS = (256, 384, 512, 1024)  # a few for each SM: each costs one more set of partial sums
_SIZES = f"BATCH PARTS {IMAGE}"


class Config(NamedTuple):
    blocks: int
    lanes: int  # neighbouring channels that a thread takes
    tile_h: int
    tile_w: int


def configs(problem: Conv) -> list[Config]:
    if not is_depthwise(problem) or problem.direction != "backward_filter" or problem.layout != "channels_last":
        return []
    (taps_h, taps_w), (height, width) = planar(problem.weight[2:], 1), planar(problem.output[2:], 1)
    together, costs = widest(problem.alignment // itemsize(problem.dtype), problem.groups), {}
    for lanes, tile_h, tile_w in product((1, 2, 4), (1, 2, 4, 7), (1, 2, 4, 7, 8)):
        span_w = (tile_w - 1) * problem.stride[-1] + (taps_w - 1) * problem.dilation[-1] + 1
        products = lanes * tile_h * tile_w * taps_h * taps_w
        registers = lanes * (taps_h * taps_w + tile_h * tile_w + span_w)
        fits = registers <= MOST_REGISTERS and products <= MOST_PRODUCTS and tile_h <= height and tile_w <= width
        if fits and together % lanes == 0:
            loads = ((tile_h - 1) * planar(problem.stride, 1)[0] + taps_h) * span_w + tile_h * tile_w
            tiles = ceil_div(problem.groups, 32 * lanes) * ceil_div(height, tile_h) * ceil_div(width, tile_w)
            costs[lanes, tile_h, tile_w] = tiles * (products + loads * (lanes + 2))
    shapes = sorted(costs, key=costs.__getitem__)
    return [Config(blocks, *shape) for blocks in _BLOCKS for shape in shapes]


def source(problem: Conv, config: Config) -> ProgramSource:
    """One kernel leaves partial sums in the workspace, and the next adds them up."""
    _, lanes, tile_h, tile_w = config
    parts = _parts(problem, *config)
    sizes = {"BATCH": problem.input[0], "CHANNELS": problem.groups, "PARTS": parts}
    largest = 2 * max(parts * problem.result.size, *(operand.span for operand in problem.operands()))
    definitions = geometry(problem, lanes, tile_h, tile_w) | sizes
    text = SizedSource(__package__, "depthwise_filter", definitions, _SIZES, largest)
    slices = ceil_div(problem.groups, 32 * lanes)
    first = text.kernel("pretune_depthwise_filter", pointers(3), parts * slices, THREADS)
    return then_summed(problem, first, parts)


def _parts(problem: Conv, blocks: int, lanes: int, tile_h: int, tile_w: int) -> int:
    height, width = planar(problem.output[2:], 1)
    rounds = ceil_div(problem.input[0] * ceil_div(height, tile_h) * ceil_div(width, tile_w), THREADS // 32)
    most = max(1, blocks // ceil_div(problem.groups, 32 * lanes))
    return ceil_div(rounds, ceil_div(rounds, most))  # an even share for each


KERNEL = OwnKernel("depthwise_filter", configs, source)
