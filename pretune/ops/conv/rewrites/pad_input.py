"""Write uneven padding out as zeros, since many engines take the same padding on both sides only."""

from msgspec.structs import replace

from pretune.backends.staging import VECTOR_BYTES, IndexMap, Variants, by_name, staged
from pretune.backends.steps import Recipe, at, counters
from pretune.schema.conv import Conv


def is_valid(problem: Conv) -> bool:
    return not (problem.direction == "backward_data" and problem.fused)  # the epilogue would meet the padding


def variants(problem: Conv) -> Variants:
    if any(before != after for before, after in problem.padding):
        yield {}


rescues = variants


def recipe(problem: Conv) -> Recipe:
    even = [min(ends) for ends in problem.padding]
    sizes = (
        size + sum(ends) - 2 * kept for size, ends, kept in zip(problem.input[2:], problem.padding, even, strict=True)
    )
    padding = tuple((kept, kept) for kept in even)
    inner = replace(problem, input=(*problem.input[:2], *sizes), padding=padding, alignment=VECTOR_BYTES)
    n, c, *pixel = counters(inner.input)
    shifted = (index - (before - kept) for index, (before, _), kept in zip(pixel, problem.padding, even, strict=True))
    link = IndexMap(inner.input, at(by_name(problem)["x"], n, c, *shifted), at(by_name(inner)["x"], n, c, *pixel))
    return staged(problem, inner, {"x": link})
