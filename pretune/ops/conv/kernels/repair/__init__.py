"""The kernel that computes each NaN of a convolution's result again. Its sizes are arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from pretune.backends.kernels.source import assemble, real_type
from pretune.backends.program import Argument, Kernel, pointers
from pretune.ops.conv import cpu
from pretune.ops.conv.kernels.ending import epilogue
from pretune.ops.conv.kernels.geometry import sizes_argument, window
from pretune.schema.conv import DIRECTIONS, Conv
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import ceil_div

_WARPS = 8  # of a block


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
    """A filter gradient has few elements with long sums, so a warp takes only a few."""
    vector = problem.alignment // itemsize(problem.dtype)
    rounds, lanes, vector = (1, 4, 1) if problem.direction == "backward_filter" else (4, 32, vector)
    definitions: dict[str, object] = {
        "ELEMENT": problem.result.dtype,
        "REAL": real_type(problem.dtype),
        "DIRECTION": DIRECTIONS.index(problem.direction),
        "LAST": problem.layout == "channels_last",
        "GROUPS": problem.groups,
        "GROUP_CHANNELS": problem.weight[1],
        "GROUP_FILTERS": problem.weight[0] // problem.groups,
        "ROUNDS": rounds,
        "LANES": lanes,
        "VECTOR": vector,
        **epilogue(problem),
    }
    for field, values in window(problem).items():
        definitions[f"{field}_DHW"] = ", ".join(map(str, values))
    arguments: tuple[Argument, ...] = (sizes_argument(problem), *pointers(len(problem.operands())))
    blocks = ceil_div(problem.result.size, _WARPS * rounds * lanes * vector)
    return Kernel(
        assemble(__package__, "epilogue repair", definitions, largest=0),
        "pretune_repair",
        arguments,
        blocks,
        32 * _WARPS,
    )
