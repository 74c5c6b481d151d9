"""Pooling by loops that are not unrolled. It takes any window, and is the witness of the tiled kernel."""

from math import prod
from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.source import assemble, blocks_for, counting
from pretune.backends.program import Kernel, ProgramSource, VaryingSizes, pointers
from pretune.ops.pool.kernels.windows.tiled import AXES, common_definitions, geometry, largest_offset
from pretune.schema.pool import Pool

_SIZES = VaryingSizes(AXES, respelled=(("constexpr", "const"),))


class Config(NamedTuple):
    """It has no choices."""


def configs(problem: Pool) -> list[Config]:
    return [] if problem.size else [Config()]


def source(problem: Pool, config: Config) -> ProgramSource:
    outer, axes, channels = geometry(problem)
    loops = (outer, *(axis.outputs if problem.direction == "forward" else axis.size for axis in axes), channels)
    definitions = common_definitions(problem) | {"COUNTERS": counting(loops, "rest"), "THREADS": prod(loops)}
    definitions |= {f"{name}_AXIS": ", ".join(map(str, axis)) for name, axis in zip("DHW", axes, strict=True)}
    text = assemble(__package__, "pool_loop", definitions, largest=largest_offset(problem))
    return ProgramSource(
        (Kernel(text, "pretune_pool_loop", pointers(len(problem.operands())), blocks_for(prod(loops)), varying=_SIZES),)
    )


KERNEL = OwnKernel("pool_loop", configs, source, is_default=True)
