"""Run a convolution in the other layout."""

from msgspec.structs import replace

from pretune.backends.staging import VECTOR_BYTES, Variants, staged
from pretune.backends.steps import Recipe
from pretune.schema.conv import Conv


def is_valid(problem: Conv) -> bool:
    return True


def variants(problem: Conv) -> Variants:
    if _inner(problem).layout != problem.layout:
        yield {}


rescues = variants


def recipe(problem: Conv) -> Recipe:
    return staged(problem, _inner(problem))


def _inner(problem: Conv) -> Conv:
    other = "channels_last" if problem.layout == "channels_first" else "channels_first"
    return replace(problem, layout=other, alignment=VECTOR_BYTES)
