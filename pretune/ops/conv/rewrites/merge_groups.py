"""Merge a convolution's narrow groups into wider ones with block-diagonal filters, which fill the tensor cores."""

from msgspec.structs import replace

from pretune.backends.staging import VECTOR_BYTES, IndexMap, Variants, by_name, staged
from pretune.backends.steps import Recipe, at, counters
from pretune.ops.conv.kernels.repair import Repair
from pretune.schema.conv import Conv

_WIDTHS = range(16, 65)  # channels in a merged group


def is_valid(problem: Conv, together: int) -> bool:
    can_repair = problem.direction == "backward_filter" or not problem.accumulate
    return together > 0 and problem.groups % together == 0 and can_repair


def variants(problem: Conv) -> Variants:
    for together in (2, 4, 8, 16) if problem.weight[1] > 1 else ():
        if together * problem.weight[1] in _WIDTHS:
            yield {"together": together}


def recipe(problem: Conv, together: int) -> Recipe:
    filters, channels, *taps = problem.weight
    groups, per_group = problem.groups // together, filters // problem.groups
    weight = (filters, together * channels, *taps)
    inner = replace(problem, groups=groups, weight=weight, layout="channels_last", alignment=VECTOR_BYTES)
    extents = (groups, together, per_group, together, channels, *taps)
    group, row_block, k, column_block, c, *tap = counters(extents)
    row = (group * together + row_block) * per_group + k
    diagonal = at(by_name(problem)["w"], row, c, *tap).within((row_block - column_block, 1))
    link = IndexMap(extents, diagonal, at(by_name(inner)["w"], row, column_block * channels + c, *tap))
    merged = staged(problem, inner, {"w": link})
    # A filter gradient drops the products across groups. The others add them, with a zero for the weight.
    return merged if problem.direction == "backward_filter" else merged.then(Repair(problem))
