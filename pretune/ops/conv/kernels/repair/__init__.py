"""The kernel that computes each NaN of a convolution's result again. Its sizes are arguments."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from pretune.backends.program import Kernel
from pretune.backends.triton.planes import THREADS, WARPS, per_axis
from pretune.backends.triton.source import arguments_of, triton_kernel
from pretune.ops.conv import cpu
from pretune.ops.conv.kernels.ending import epilogue
from pretune.ops.conv.kernels.geometry import window
from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import ceil_div

_TILE_BYTES, _FILTER_TILE = 8192, 128


class Repair(NamedTuple):
    """The step that computes each NaN of the result again from the definition: added zeros may have made it."""

    problem: Conv

    @property
    def buffers(self) -> tuple[str, ...]:
        return tuple(operand.name for operand in self.problem.operands())

    def kernel(self) -> Kernel:
        return repair_kernel(self.problem)

    def on_host(self, pointers: Sequence[int]) -> None:
        cpu.repair(self.problem, pointers)


def repair_kernel(problem: Conv) -> Kernel:
    """A filter gradient has few elements with long sums, so a program takes only a few, and one at a time."""
    given, made, is_filter = arguments_of(problem), problem.result, problem.direction == "backward_filter"
    tile, run = (_FILTER_TILE, 1) if is_filter else (_TILE_BYTES // itemsize(made.dtype), THREADS)
    given |= epilogue(problem) | window(problem)
    given |= {
        "result": given[made.name],
        "size": made.size,
        "terms": prod(problem.output) // problem.output[1] if is_filter else prod(problem.weight) // made.shape[1],
        "inputs": (*per_axis("d h w", problem.input[2:]).values(),),
        "outputs": (*per_axis("d h w", problem.output[2:]).values(),),
        "DIRECTION": problem.direction,
        "GROUPS": problem.groups,
        "CHANNELS": problem.weight[1],
        "FILTERS": problem.weight[0] // problem.groups,
        "LAST": problem.layout == "channels_last",
        "TILE": tile,
        "RUN": run,
        "TERMS": THREADS // run,
    }
    return triton_kernel(__package__, "repair", ceil_div(made.size, tile), WARPS, given)
