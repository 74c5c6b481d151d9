"""Copy a convolution's operands to aligned memory, because cuDNN takes every pointer to be aligned to 16 bytes."""

from msgspec.structs import replace

from pretune.backends.staging import VECTOR_BYTES, Nesting, Variants, staged
from pretune.backends.steps import Recipe
from pretune.schema.conv import Conv

NESTING = Nesting(later=True)


def is_valid(problem: Conv) -> bool:
    return True


def variants(problem: Conv) -> Variants:
    if problem.alignment < VECTOR_BYTES:
        yield {}


rescues = variants


def recipe(problem: Conv) -> Recipe:
    return staged(problem, replace(problem, alignment=VECTOR_BYTES))
