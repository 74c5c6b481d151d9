"""Pooling by loops that are not unrolled. It takes any window, and is the witness of the tiled kernel."""

from functools import partial
from math import prod
from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.sizes import Fields, counting
from pretune.backends.kernels.source import SizedSource, blocks_for
from pretune.backends.program import ProgramSource, pointers
from pretune.ops.pool.kernels.windows.tiled import SIZES, common_definitions, geometry, largest_offset
from pretune.schema.pool import Pool


class Config(NamedTuple):
    """It has no choices."""


def configs(problem: Pool) -> list[Config]:
    return [] if problem.size else [Config()]


def source(problem: Pool, config: Config) -> ProgramSource:
    outer, axes, channels = geometry(problem)
    loops = (outer, *(axis.outputs if problem.direction == "forward" else axis.size for axis in axes), channels)
    definitions = common_definitions(problem) | {"COUNTERS": partial(counting, loops, "rest"), "THREADS": prod(loops)}
    definitions |= {f"{name}_AXIS": Fields(axis[:2], axis[2:]) for name, axis in zip("DHW", axes, strict=True)}
    text = SizedSource(__package__, "pool_loop", definitions, SIZES, largest_offset(problem))
    return ProgramSource(
        (text.kernel("pretune_pool_loop", pointers(len(problem.operands())), blocks_for(prod(loops))),)
    )


KERNEL = OwnKernel("pool_loop", configs, source, is_default=True)
