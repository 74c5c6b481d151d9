"""Depthwise and few-channel convolutions of three axes, in all three directions. Their sizes are arguments."""

from collections import Counter
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

from msgspec.structs import replace

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.occupancy import parts_of_a_slice
from pretune.backends.program import ProgramSource
from pretune.backends.triton.planes import THREADS, WARPS, per_axis
from pretune.backends.triton.source import arguments_of, power_of_two, scratch, triton_kernel
from pretune.ops.conv.kernels.direct.tiling import axes_of, one_load_wide, terms_of, tiled
from pretune.ops.conv.kernels.ending import summed_after
from pretune.ops.conv.kernels.geometry import window
from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import Shape, ceil_div

_FEW, _MOST_PAIRS = 8, 256  # of a group's channels and filters; with more, tensor cores win
_MOST_WEIGHTS = 1 << 20  # so that offsets into them, and into their partial sums, fit 32 bits
_MOST_PRODUCTS, _MOST_REGISTERS = 900, 240  # of a lane, and of a thread
_ENOUGH_THREADS = 1 << 16
_PROGRAMS_PER_SM = 12  # whole waves, whether an SM holds 2, 3, 4 or 6


class Config(NamedTuple):
    tile_d: int  # with 1, a filter's layers along the depth are a loop
    tile_h: int
    tile_w: int
    filters: int  # channels of the result to a lane
    lanes: int  # to a thread
    barrier: int  # after a window's loads


def configs(problem: Conv) -> list[Config]:
    """For one and two axes, the other kernels are faster."""
    if len(problem.stride) < 3 or problem.dtype == "f64" or problem.accumulate or problem.sm_count or problem.residual:
        return []
    weights, pairs = prod(problem.weight), prod(problem.weight[:2]) // problem.groups
    is_few = min(problem.weight[1], pairs // problem.weight[1]) <= _FEW and pairs <= _MOST_PAIRS
    if problem.activation != "identity" or not is_few or weights > _MOST_WEIGHTS:
        return []
    (batch, channels, depth, height, width), costs = tiled(problem), dict[Config, float]()
    for config, each in _instructions(replace(problem, **next(problem.stand_ins())[1])).items():
        tiles = ceil_div(depth, config.tile_d) * ceil_div(height, config.tile_h) * ceil_div(width, config.tile_w)
        costs[config] = each * max(batch * tiles * channels // config.filters // config.lanes, _ENOUGH_THREADS)
    alike = Counter[Any]()
    for config in sorted(costs, key=costs.__getitem__):  # the assembler's schedule is erratic, so vary what comes first
        costs[config] *= 1.1 ** alike[kind := (config.tile_d == 1, *config[3:])]
        alike[kind] += 1
    return sorted(costs, key=costs.__getitem__)


@lru_cache(maxsize=64)
def _instructions(problem: Conv) -> dict[Config, float]:
    """Roughly how many a thread issues, for each configuration that fits its registers. No size has a part in that."""
    strides = problem.stride if problem.direction == "backward_data" else (1, 1, 1)
    depths, heights, widths = (range(stride, 9, stride) for stride in strides)
    is_last, channels, pairs = problem.layout == "channels_last", tiled(problem)[1], prod(problem.weight[:2])
    vectors = [
        count for count in (1, 2, 4) if count == 1 or (is_last and pairs == problem.groups and not pairs % count)
    ]
    blocks, found = [count for count in (1, 2, 3, 4, 8) if _made(problem) % count == 0], {}
    for tile in product(sorted({1, *depths}), heights, widths):
        axes, layers = axes_of(problem, tile), _layers(problem, tile)
        places, taps, loads = prod(tile), prod(problem.weight[2:]) // layers, prod(len(axis.window) for axis in axes)
        products = prod(sum(at is not None for row in axis.terms for at in row) for axis in axes)
        sums, factors = (taps, places) if problem.direction == "backward_filter" else (places, taps)
        for filters, lanes, barrier in product(blocks, vectors, (0, 1)):
            registers = ceil_div(lanes * itemsize(problem.dtype), 4) * loads + lanes * (filters * sums + factors)
            if filters * products <= _MOST_PRODUCTS and registers <= _MOST_REGISTERS:
                apart = filters if is_last and channels > filters else tile[2]  # of neighbouring lanes' elements
                turn = lanes * (filters * products + 2 * loads) + loads * (1 + apart) + 3 * filters * factors + 100
                total = layers * pairs // channels * turn + (3 + apart) * filters * places + 200
                found[Config(*tile, filters, lanes, barrier)] = total * (1.15 if barrier == (lanes > 1) else 1)
    return found


def _made(problem: Conv) -> int:
    return tiled(problem)[1] // problem.groups


def _layers(problem: Conv, tile: Shape) -> int:
    return problem.weight[2] if tile[0] == 1 else 1


def source(problem: Conv, config: Config) -> ProgramSource:
    given, (batch, channels, *sizes) = _arguments(problem, config), tiled(problem)
    tiles, blocks = batch * prod(map(ceil_div, sizes, config[:3])), channels // config.filters
    size, lanes = prod(problem.weight), given["LANES"]
    if problem.direction == "backward_filter":
        together = min(power_of_two(blocks + 1) // 2, 32 * config.lanes) if given["LAST"] else 1
        slices = ceil_div(blocks, together) * given["READ"] * given["LAYERS"]
        parts = parts_of_a_slice(ceil_div(tiles, lanes // together), slices, _PROGRAMS_PER_SM // config.lanes)
        given |= {"partial": scratch(), "parts": parts, "BLOCKS": together}
        first = triton_kernel(__package__, "direct_filter", slices * parts, WARPS, given)
        return summed_after(problem, first, parts)
    before = []
    if given["LAST"] and blocks > 4:  # neighbouring lanes have other filters, whose weights should be neighbours too
        moving = given | {"transposed": scratch(), "ROWS": problem.weight[0], "SIZE": size}
        before.append(triton_kernel(__package__, "direct_transpose", ceil_div(size, lanes), WARPS, moving))
        filters, strides = problem.weight[0], _weight_strides(problem)
        given["w"] = one_load_wide(scratch(), config.lanes)
        group, made, read, tap = _by_roles(problem, 1, filters * strides[1], filters * strides[2])
        given["W_STRIDES"] = group, made * (given["MADE"] > 1), read, tap
    kernel = triton_kernel(__package__, "direct", ceil_div(tiles * blocks, lanes), WARPS, given)
    return ProgramSource((*before, kernel), 4 * size * len(before))


def _weight_strides(problem: Conv) -> Shape:
    """Of its filters, channels and taps."""
    channels, taps = problem.weight[1], prod(problem.weight[2:])
    return (channels * taps, 1, channels) if problem.layout == "channels_last" else (channels * taps, taps, 1)


def _by_roles(problem: Conv, filters: int, channels: int, taps: int) -> Shape:
    """From those strides, the ones of the groups, the channels made, the channels read and the taps."""
    made, read = (channels, filters) if problem.direction == "backward_data" else (filters, channels)
    return filters * problem.weight[0] // problem.groups, made, read, taps


def _arguments(problem: Conv, config: Config) -> dict[str, Any]:
    given, axes, is_backward = arguments_of(problem), axes_of(problem, config[:3]), problem.direction == "backward_data"
    given |= {each.name: one_load_wide(given[each.name], config.lanes) for each in problem.operands()}
    layers, read = _layers(problem, config), problem.sources[0].shape
    _, stride, gap, pad = (values[0] for values in window(problem).values())
    shift, gap, divisor = (0, 0, 1) if config.tile_d > 1 else (pad, -gap, stride) if is_backward else (-pad, gap, 1)
    for name, tile, axis in zip("DHW", config, axes, strict=False):
        given |= {f"TILE_{name}": list(range(tile)), f"WINDOW_{name}": axis.window}
    return given | {
        "source": given[problem.sources[0].name],
        "result": given[problem.result.name],
        "batch": read[0],
        **per_axis("depth height width", tiled(problem)[2:]),
        **per_axis("source_depth source_height source_width", read[2:]),
        "GROUPS": problem.groups,
        "READ": read[1] // problem.groups,
        "MADE": _made(problem),
        "FILTERS": config.filters,
        "W_STRIDES": _by_roles(problem, *_weight_strides(problem)),
        "STEPS": [axis.step for axis in axes],
        "TAPS": prod(problem.weight[2:]) // layers,
        "TERMS": terms_of(axes),
        "TILE": power_of_two(prod(config[:3])),
        "WINDOW": power_of_two(prod(len(axis.window) for axis in axes)),
        "WEIGHTS": power_of_two(config.filters * prod(problem.weight[2:]) // layers),
        "BARRIER": config.barrier,
        "LAYERS": layers,
        "SHIFT": shift,
        "GAP": gap,
        "DIVISOR": divisor,
        "LANES": THREADS * config.lanes,
        "LAST": problem.layout == "channels_last",
    }


KERNEL = OwnKernel("direct", configs, source)
