"""Run a data gradient of stride 1 as a forward convolution with the filter flipped and transposed."""

from msgspec.structs import replace

from pretune.backends.staging import VECTOR_BYTES, IndexMap, Nesting, Variants, by_name, same_indices, staged
from pretune.backends.steps import Recipe, at, counters
from pretune.schema.conv import Conv

NESTING = Nesting(later=True)


def is_valid(problem: Conv) -> bool:
    return problem.direction == "backward_data" and set(problem.stride) == {1} and min(map(min, _padding(problem))) >= 0


def variants(problem: Conv) -> Variants:
    yield {}


def recipe(problem: Conv) -> Recipe:
    filters, channels, *taps = problem.weight
    per_group = filters // problem.groups
    inner = replace(
        problem,
        direction="forward",
        input=problem.output,
        weight=(problem.input[1], per_group, *taps),
        padding=_padding(problem),
        alignment=VECTOR_BYTES,
    )
    outers, inners = by_name(problem), by_name(inner)
    extents = (problem.groups, per_group, channels, *taps)
    group, k, c, *tap = counters(extents)
    flipped = (index * -1 + (count - 1) for index, count in zip(tap, taps, strict=True))
    weight = IndexMap(
        extents, at(outers["w"], group * per_group + k, c, *flipped), at(inners["w"], group * channels + c, k, *tap)
    )
    links = {"x": same_indices(outers["y"], inners["x"]), "y": same_indices(outers["x"], inners["y"]), "w": weight}
    return staged(problem, inner, links)


def _padding(problem: Conv) -> tuple[tuple[int, int], ...]:
    axes = zip(problem.weight[2:], problem.dilation, problem.padding, strict=True)
    return tuple((gap * (taps - 1) - before, gap * (taps - 1) - after) for taps, gap, (before, after) in axes)
