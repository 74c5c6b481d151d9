"""Pad both channel counts with zeros to whole vectors, channels last, which is what tensor cores want."""

from msgspec.structs import replace

from pretune.backends.staging import VECTOR_BYTES, Variants, per_vector, staged
from pretune.backends.steps import Recipe
from pretune.schema.conv import Conv
from pretune.schema.tensor import round_up


def is_valid(problem: Conv) -> bool:
    return problem.groups == 1


def variants(problem: Conv) -> Variants:
    if any(channels % per_vector(problem.dtype) for channels in problem.weight[:2]):
        yield {}


def recipe(problem: Conv) -> Recipe:
    filters, channels = (round_up(count, per_vector(problem.dtype)) for count in problem.weight[:2])
    inner = replace(
        problem,
        input=(problem.input[0], channels, *problem.input[2:]),
        weight=(filters, channels, *problem.weight[2:]),
        layout="channels_last",
        alignment=VECTOR_BYTES,
    )
    return staged(problem, inner)
