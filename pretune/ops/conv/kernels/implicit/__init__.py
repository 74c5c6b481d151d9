"""Convolutions that are too small to fill the GPU with cuDNN's tiles: 16 bits, channels last, one or two axes."""

from math import prod
from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.occupancy import HOPPER_SMS
from pretune.backends.program import ProgramSource
from pretune.backends.triton.planes import WARPS, per_axis
from pretune.backends.triton.source import Constant, arguments_of, in_vectors, scratch, triton_kernel
from pretune.ops.conv.kernels.ending import epilogue, summed_after
from pretune.ops.conv.kernels.geometry import window
from pretune.schema.conv import Conv
from pretune.schema.tensor import ceil_div

_MOST_FLOPS, _LEAST_CHANNELS = 4e9, 16
_TILES = ((64, 16, 128), (64, 32, 128), (64, 64, 64), (64, 64, 128), (128, 64, 64))
_PARTS = (1, 2, 4, 8, 12)


class Config(NamedTuple):
    pixels: int
    filters: int
    terms: int
    parts: int  # into which the terms are split, for a second kernel to add up


def configs(problem: Conv) -> list[Config]:
    is_gathered = problem.direction == "forward" or (problem.direction == "backward_data" and prod(problem.stride) == 1)
    if problem.dtype not in ("f16", "bf16") or problem.layout != "channels_last" or not is_gathered:
        return []
    if problem.groups > 1 or len(problem.stride) > 2 or problem.accumulate or problem.sm_count:
        return []
    if problem.flops > _MOST_FLOPS or min(problem.weight[:2]) < _LEAST_CHANNELS:
        return []
    is_linear = problem.activation == "identity" and not problem.residual
    found = (Config(*tile, parts) for tile in _TILES for parts in (_PARTS if is_linear else (1,)))
    return sorted(found, key=lambda config: _microseconds(problem, config))


def _programs(problem: Conv, config: Config) -> int:
    columns = problem.result.shape[1]
    return ceil_div(problem.result.size // columns, config.pixels) * ceil_div(columns, config.filters) * config.parts


def _microseconds(problem: Conv, config: Config) -> float:
    """Roughly: a program waits for each tile of terms, unless the L2 cache holds all programs up."""
    turns = ceil_div(ceil_div(problem.sources[0].shape[1], config.terms) * prod(problem.weight[2:]), config.parts)
    loaded = ceil_div(_programs(problem, config), HOPPER_SMS) * (config.pixels + config.filters) * config.terms
    return turns * max(0.2, loaded / 4e4) + (config.parts > 1) * (2 + config.parts * problem.result.size / 4e5)


def source(problem: Conv, config: Config) -> ProgramSource:
    given, read, made = arguments_of(problem), problem.sources[0], problem.result
    given |= epilogue(problem) | {name: values[1:] for name, values in window(problem).items()}
    if problem.direction != "forward":
        axes = zip(given["DILATION"], given["TAPS"], given["PAD"], strict=True)
        given["PAD"] = [gap * (taps - 1) - before for gap, taps, before in axes]
    given |= {
        "source": given[read.name],
        "result": scratch() if config.parts > 1 else given[made.name],
        "rows": made.size // made.shape[1],
        "columns": in_vectors(problem, made.shape[1]),
        "terms": in_vectors(problem, read.shape[1]),
        **per_axis("depth height width", made.shape[2:]),
        **per_axis("source_depth source_height source_width", read.shape[2:]),
        "parts": config.parts if config.parts > 1 else Constant(1),
        "FORWARD": problem.direction == "forward",
        **dict(zip(("TILE_M", "TILE_N", "TILE_K"), config, strict=False)),
    }
    kernel = triton_kernel(__package__, "implicit", _programs(problem, config), WARPS, given)
    if config.parts == 1:
        return ProgramSource((kernel,))
    return summed_after(problem, kernel, config.parts)


KERNEL = OwnKernel("implicit", configs, source)
