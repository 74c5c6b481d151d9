"""Pooling by loops that are not unrolled. It takes any window, and is the witness of the tiled kernel."""

from math import prod

from pretune.backends.kernels.pool import common_definitions, geometry, largest_offset
from pretune.backends.kernels.source import assemble, blocks_for, counting
from pretune.backends.program import Kernel, ProgramSource, pointers
from pretune.schema.pool import Pool

IS_DEFAULT = True


def variants(problem: Pool) -> list[dict[str, int]]:
    return [{}]


def source(problem: Pool) -> ProgramSource:
    outer, axes, channels = geometry(problem)
    loops = (outer, *(axis.outputs if problem.direction == "forward" else axis.size for axis in axes), channels)
    definitions = common_definitions(problem) | {"COUNTERS": counting(loops, "rest"), "THREADS": prod(loops)}
    definitions |= {f"{name}_AXIS": ", ".join(map(str, axis)) for name, axis in zip("DHW", axes, strict=True)}
    text = assemble("pool_loop", definitions, largest=largest_offset(problem))
    return ProgramSource(
        (Kernel(text, "pretune_pool_loop", pointers(len(problem.operands())), blocks_for(prod(loops))),)
    )
