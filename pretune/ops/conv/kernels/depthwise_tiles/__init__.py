"""Depthwise convolutions of one or two axes, channels last, in all three directions. Their sizes are arguments."""

from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.occupancy import HOPPER_SMS
from pretune.backends.kernels.source import widest
from pretune.backends.program import ProgramSource
from pretune.backends.triton.planes import WARPS, per_axis
from pretune.backends.triton.source import arguments_of, power_of_two, scratch, triton_kernel
from pretune.ops.conv.kernels.depthwise.forward import is_depthwise, planar
from pretune.ops.conv.kernels.direct.tiling import axes_of, one_load_wide, terms_of, tiled
from pretune.ops.conv.kernels.ending import summed_after
from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import ceil_div

_ROOMY_REGISTERS, _MOST_REGISTERS, _MOST_PRODUCTS = 130, 200, 1600  # of a thread
_MOST_TILE, _MOST_ALONG_AN_AXIS = 14, 1 << 29


class Config(NamedTuple):
    tile_h: int
    tile_w: int
    lanes: int  # neighbouring channels to a thread
    programs: int  # at most, for each multiprocessor


def configs(problem: Conv) -> list[Config]:
    if not is_depthwise(problem) or problem.layout != "channels_last" or problem.activation != "identity":
        return []
    longest = max(*problem.input[2:], *problem.output[2:])
    if problem.residual or longest > _MOST_ALONG_AN_AXIS or 2 * prod(problem.weight[2:]) > _MOST_REGISTERS:
        return []
    (height, width), costs = planar(tiled(problem)[2:], 1), dict[Config, float]()
    # Each of a filter gradient's programs costs a partial sum. The others' many programs stream large tensors best.
    programs = {3: 1.0, 2: 1.15} if problem.direction == "backward_filter" else {64: 1.0, 3: 1.0}
    for (tile_h, tile_w, lanes), each in _instructions(replace(problem, **next(problem.stand_ins())[1])).items():
        total = each * ceil_div(height, tile_h) * ceil_div(width, tile_w)
        costs |= {Config(tile_h, tile_w, lanes, count): total * factor for count, factor in programs.items()}
    return sorted(costs, key=costs.__getitem__)


@lru_cache(maxsize=64)
def _instructions(problem: Conv) -> dict[tuple[int, int, int], float]:
    """Roughly how many a tile takes for one channel, for each tile and number of lanes that fit the registers."""
    strides = planar(problem.stride, 1) if problem.direction == "backward_data" else (1, 1)
    together, found = widest(problem.alignment // itemsize(problem.dtype), problem.groups), {}
    heights, widths = ([stride * each for each in (1, 2, 4, 7) if stride * each <= _MOST_TILE] for stride in strides)
    for tile_h, tile_w, lanes in product(heights if len(problem.stride) > 1 else [1], widths, (1, 2, 4, 8)):
        axes = axes_of(problem, (1, tile_h, tile_w))
        loads = prod(len(axis.window) for axis in axes) + tile_h * tile_w * (problem.direction == "backward_filter")
        products = lanes * sum(term >= 0 for term in terms_of(axes))
        registers = ceil_div(lanes * itemsize(problem.dtype), 4) * loads + lanes * prod(problem.weight[2:])
        crowded = max(1, registers / _ROOMY_REGISTERS)
        if together % lanes == 0 and loads and registers <= _MOST_REGISTERS and products <= _MOST_PRODUCTS:
            found[tile_h, tile_w, lanes] = (products + 4 * lanes * loads + 3 * tile_h * tile_w + 120) / lanes * crowded
    return found


def source(problem: Conv, config: Config) -> ProgramSource:
    given, (_, down, across) = arguments_of(problem), (axes := axes_of(problem, (1, *config[:2])))
    given |= {each.name: one_load_wide(given[each.name], config.lanes) for each in problem.operands()}
    sizes, taps, warp = planar(tiled(problem)[2:], 1), prod(problem.weight[2:]), 32 * config.lanes
    rounds = ceil_div(problem.input[0] * prod(map(ceil_div, sizes, config[:2])), WARPS)
    turns = ceil_div(rounds, max(1, HOPPER_SMS * config.programs * warp // problem.groups))
    slots = ceil_div(rounds, turns)
    given |= {
        "source": given[problem.sources[0].name],
        "result": given[problem.result.name],
        "partial": scratch(),
        "slots": slots,
        "batch": problem.input[0],
        **per_axis("depth height width", tiled(problem)[2:]),
        **per_axis("source_depth source_height source_width", problem.sources[0].shape[2:]),
        "CHANNELS": problem.groups,
        "TILE_H": list(range(config.tile_h)),
        "TILE_W": list(range(config.tile_w)),
        "TILE": power_of_two(config.tile_h * config.tile_w),
        "STEPS": [down.step, across.step],
        "WINDOW_H": down.window,
        "WINDOW_W": across.window,
        "WINDOW": power_of_two(len(down.window) * len(across.window)),
        "TAPS": taps,
        "WEIGHTS": power_of_two(taps),
        "TERMS": terms_of(axes),
        "WARP": warp,
        "WARPS": WARPS,
    }
    programs = ceil_div(slots * problem.groups, warp)
    if problem.direction != "backward_filter":
        return ProgramSource((triton_kernel(__package__, "depthwise_tiles", programs, WARPS, given),))
    first = triton_kernel(__package__, "depthwise_tiles_filter", programs, WARPS, given)
    return summed_after(problem, first, slots)


KERNEL = OwnKernel("depthwise_tiles", configs, source)
