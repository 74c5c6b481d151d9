"""Depthwise forward convolutions of one or two axes, with the epilogue in the same kernel."""

from itertools import product
from math import prod

from pretune.backends.gpu.kernels.source import Kernel, assemble, blocks_for, counting, widest
from pretune.schema.conv import RESIDUALS, Conv
from pretune.schema.dtypes import itemsize
from pretune.schema.problem import Problem

_THREADS = 128
_MOST_REGISTERS = 200
_MOST_PRODUCTS = 4000  # unrolled in one thread; more takes seconds to compile and overflows the instruction cache
_ENOUGH_THREADS = 1 << 16


def variants(problem: Problem) -> list[dict[str, int]]:
    if not isinstance(problem, Conv) or problem.direction != "forward" or len(problem.stride) > 2:
        return []
    depthwise = problem.groups == problem.input[1] == problem.weight[0]
    if not depthwise or problem.dtype == "f64" or problem.accumulate or problem.sm_count:
        return []
    (taps_h, taps_w), (height, width) = _planar(problem.weight[2:], 1), _planar(problem.output[2:], 1)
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
            or registers > _MOST_REGISTERS
            or products > _MOST_PRODUCTS
        ):
            continue
        # Instructions issued, roughly: products, conversions and loads. Too few threads leave the GPU idle.
        threads = problem.input[0] * problem.groups // lanes * blocks_for(height, tile_h) * blocks_for(width, tile_w)
        inputs = ((tile_h - 1) * _planar(problem.stride, 1)[0] + taps_h) * span_w + taps_h * taps_w
        scattered = tile_w if problem.layout == "channels_first" else 1
        costs[lanes, tile_h, tile_w] = max(threads, _ENOUGH_THREADS) * (
            products + inputs * (lanes + 4 * scattered) + 2 * registers
        )
    return [
        dict(zip(("lanes", "tile_h", "tile_w"), shape, strict=True)) for shape in sorted(costs, key=costs.__getitem__)
    ]


def kernel(problem: Conv, lanes: int, tile_h: int, tile_w: int) -> Kernel:
    operands = problem.operands()
    height, width = _planar(problem.output[2:], 1)
    loops = {"CHANNEL": problem.groups // lanes, "ROW": blocks_for(height, tile_h), "COLUMN": blocks_for(width, tile_w)}
    order = ("ROW", "COLUMN", "CHANNEL") if problem.layout == "channels_last" else ("CHANNEL", "ROW", "COLUMN")
    extents = (problem.input[0], *(loops[name] for name in order))
    definitions: dict[str, object] = {name: f"i{loop}" for loop, name in enumerate(order, 1)}
    for operand in operands[:3]:
        strides = (*operand.strides[:2], *_planar(operand.strides[2:], 0))
        definitions[f"{operand.name.upper()}_STRIDES"] = ", ".join(map(str, strides))
    for names, values in {
        "HEIGHT WIDTH": _planar(problem.input[2:], 1),
        "OUT_HEIGHT OUT_WIDTH": (height, width),
        "TAPS_H TAPS_W": _planar(problem.weight[2:], 1),
        "STRIDE_H STRIDE_W": _planar(problem.stride, 1),
        "DILATION_H DILATION_W": _planar(problem.dilation, 1),
        "PAD_H PAD_W": _planar(tuple(before for before, _ in problem.padding), 0),
        "TILE_H TILE_W": (tile_h, tile_w),
    }.items():
        definitions |= zip(names.split(), values, strict=True)
    definitions |= {
        "ELEMENT": operands[0].dtype,
        "LANES": lanes,
        "COUNTERS": counting(extents, "thread"),
        "THREADS": prod(extents),
        "BIAS": problem.bias,
        "RESIDUAL": RESIDUALS.index(problem.residual or "none"),
        "ACTIVATION": problem.activation,
        "NEGATIVE_SLOPE": repr(problem.negative_slope),
    }
    source = assemble("depthwise", definitions, largest=2 * max(operand.span for operand in operands))
    return Kernel(source, "pretune_depthwise", len(operands), blocks_for(prod(extents), _THREADS), _THREADS)


def _planar(values: tuple[int, ...], missing: int) -> tuple[int, ...]:
    return (missing, *values)[-2:]
