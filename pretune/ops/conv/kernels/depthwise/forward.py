"""Depthwise forward convolutions of one or two axes, with the epilogue in the same kernel."""

from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.sizes import Fields, counting
from pretune.backends.kernels.source import SizedSource, widest
from pretune.backends.program import ProgramSource, pointers
from pretune.ops.conv.kernels.ending import epilogue
from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import ceil_div

THREADS = 128
MOST_REGISTERS = 200
MOST_PRODUCTS = 4000  # unrolled in one thread; more takes seconds to compile and overflows the instruction cache
_ENOUGH_THREADS = 1 << 16
_ROOMY_WEIGHTS = 80  # a thread keeps its lanes' whole filters, and with more of them few threads fit an SM
IMAGE = "HEIGHT WIDTH OUT_HEIGHT OUT_WIDTH"
_SIZES = f"THREADS X_STRIDES Y_STRIDES {IMAGE} COUNTERS"


def is_depthwise(problem: Conv) -> bool:
    """And of a kind that these kernels take."""
    if not problem.groups == problem.input[1] == problem.weight[0]:
        return False
    return len(problem.stride) <= 2 and problem.dtype != "f64" and not problem.accumulate and not problem.sm_count


class Config(NamedTuple):
    lanes: int  # neighbouring channels that a thread takes
    tile_h: int
    tile_w: int


def configs(problem: Conv) -> list[Config]:
    if not is_depthwise(problem) or problem.direction != "forward":
        return []
    (taps_h, taps_w), (height, width) = planar(problem.weight[2:], 1), planar(problem.output[2:], 1)
    step, gap = problem.stride[-1], problem.dilation[-1]
    together = (
        widest(problem.alignment // itemsize(problem.dtype), problem.groups) if problem.layout == "channels_last" else 1
    )
    costs = {}
    for lanes, tile_h, tile_w in product((1, 2, 4, 8), (1, 2, 4, 7, 8), (1, 2, 4, 7, 8)):
        span_w = (tile_w - 1) * step + (taps_w - 1) * gap + 1
        registers = lanes * (tile_h * tile_w + span_w + min(taps_h, tile_h) * taps_w)
        products = lanes * tile_h * tile_w * taps_h * taps_w
        if (
            together % lanes
            or tile_h > height
            or tile_w > width
            or registers > MOST_REGISTERS
            or products > MOST_PRODUCTS
        ):
            continue
        # Instructions issued, roughly: products, conversions and loads. Too few threads leave the GPU idle.
        threads = problem.input[0] * problem.groups // lanes * ceil_div(height, tile_h) * ceil_div(width, tile_w)
        inputs = ((tile_h - 1) * planar(problem.stride, 1)[0] + taps_h) * span_w + taps_h * taps_w
        scattered = tile_w if problem.layout == "channels_first" else 1
        crowded = 2 if lanes * taps_h * taps_w > _ROOMY_WEIGHTS else 1
        each = products + inputs * (lanes + 4 * scattered) + 2 * registers
        costs[Config(lanes, tile_h, tile_w)] = max(threads, _ENOUGH_THREADS) * each * crowded
    return sorted(costs, key=costs.__getitem__)


def source(problem: Conv, config: Config) -> ProgramSource:
    lanes, tile_h, tile_w = config
    operands = problem.operands()
    height, width = planar(problem.output[2:], 1)
    loops = {"CHANNEL": problem.groups // lanes, "ROW": ceil_div(height, tile_h), "COLUMN": ceil_div(width, tile_w)}
    order = ("ROW", "COLUMN", "CHANNEL") if problem.layout == "channels_last" else ("CHANNEL", "ROW", "COLUMN")
    extents = (problem.input[0], *(loops[name] for name in order))
    definitions: dict[str, object] = {name: f"i{loop}" for loop, name in enumerate(order, 1)}
    for operand in (*problem.sources, problem.result):
        strides = (*operand.strides[:2], *planar(operand.strides[2:], 0))
        definitions[f"{operand.name.upper()}_STRIDES"] = Fields(strides[:3], strides[3:])
    definitions |= geometry(problem, lanes, tile_h, tile_w) | {
        "COUNTERS": partial(counting, extents, "thread"),
        "THREADS": prod(extents),
        **epilogue(problem),
    }
    text = SizedSource(__package__, "depthwise", definitions, _SIZES, 2 * max(operand.span for operand in operands))
    blocks = ceil_div(prod(extents), THREADS)
    return ProgramSource((text.kernel("pretune_depthwise", pointers(len(operands)), blocks, THREADS),))


def geometry(problem: Conv, lanes: int, tile_h: int, tile_w: int) -> dict[str, object]:
    definitions: dict[str, object] = {"ELEMENT": problem.result.dtype, "LANES": lanes}
    for names, values in {
        "HEIGHT WIDTH": planar(problem.input[2:], 1),
        "OUT_HEIGHT OUT_WIDTH": planar(problem.output[2:], 1),
        "TAPS_H TAPS_W": planar(problem.weight[2:], 1),
        "STRIDE_H STRIDE_W": planar(problem.stride, 1),
        "DILATION_H DILATION_W": planar(problem.dilation, 1),
        "PAD_H PAD_W": planar(tuple(before for before, _ in problem.padding), 0),
        "TILE_H TILE_W": (tile_h, tile_w),
    }.items():
        definitions |= zip(names.split(), values, strict=True)
    return definitions


def planar(values: tuple[int, ...], missing: int) -> tuple[int, ...]:
    return (missing, *values)[-2:]


KERNEL = OwnKernel("depthwise", configs, source)
