"""Dense 2-D convolutions with an epilogue, on the tensor cores. Their sizes are arguments."""

from math import prod
from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.source import widest
from pretune.backends.program import ProgramSource
from pretune.backends.triton.source import Multiple, arguments_of, triton_kernel
from pretune.schema.conv import Conv
from pretune.schema.tensor import ceil_div


class Config(NamedTuple):
    pixels: int  # of a tile
    filters: int
    warps: int
    stages: int
    early: int = 0


_CONFIGS = [
    Config(*each)
    for each in (
        (128, 128, 8, 3), (128, 64, 4, 3), (64, 128, 4, 3), (128, 256, 8, 3), (64, 64, 4, 4), (128, 128, 4, 4),
        (128, 128, 4, 3), (128, 128, 8, 4), (128, 128, 8, 2), (64, 128, 4, 2), (64, 128, 4, 4), (128, 64, 4, 4),
        (256, 64, 8, 3), (256, 128, 8, 3), (64, 256, 8, 3), (64, 64, 4, 2), (128, 256, 8, 4),
    )
]  # fmt: skip


def configs(problem: Conv) -> list[Config]:
    is_dense = problem.groups == 1 and len(problem.stride) == 2 and problem.direction == "forward"
    in_vectors = problem.alignment == 16 and problem.input[1] % 16 == problem.weight[0] % 8 == 0
    is_laid_out = problem.layout == "channels_last" and problem.dtype in ("f16", "bf16") and in_vectors
    if not (problem.fused and is_dense and is_laid_out) or problem.sm_count:
        return []
    return [config for config in _CONFIGS if config.filters < 2 * max(64, problem.weight[0])]


def source(problem: Conv, config: Config) -> ProgramSource:
    (batch, filters, *output), channels = problem.output, problem.input[1]
    pixels, tile_c = batch * prod(output), widest(64, channels)
    sizes = (*problem.input[2:], *output, *problem.stride, *(before for before, _ in problem.padding))
    names = ("height", "width", "out_height", "out_width", "stride_h", "stride_w", "pad_h", "pad_w")
    given = arguments_of(problem) | dict(zip(names, sizes, strict=True))
    given |= {
        "slope": float(problem.negative_slope),
        "pixels": pixels,
        "channels": Multiple(channels, 16),
        "filters": Multiple(filters, 8),
        "TAPS": problem.weight[2:],
        "DILATION": problem.dilation,
        "PADDED": any(map(any, problem.padding)),
        "ACTIVATION": problem.activation,
        "AFTER": problem.residual == "after_activation",
        "TILE_P": config.pixels,
        "TILE_F": config.filters,
        "TILE_C": tile_c,
        "STAGES": min(config.stages, prod(problem.weight[1:]) // tile_c),
        "EARLY": config.early,
    }
    programs = ceil_div(pixels, config.pixels) * ceil_div(filters, config.filters)
    return ProgramSource((triton_kernel(__package__, "fused_conv", programs, config.warps, given),))


KERNEL = OwnKernel("fused_conv", configs, source)
