"""Run a convolution on part of the batch at a time: for tensors past 2^31 elements, and to fit a workspace limit."""

from msgspec.structs import replace

from pretune.backends.staging import MOST_SCRATCH, Nesting, Variants
from pretune.backends.steps import Call, Recipe
from pretune.schema.calls import pointer_alignment
from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize

NESTING = Nesting(later=True)
MAX_ELEMENTS = 2**31 - 1  # past this, most of cuDNN's engines decline
_BATCHED = ("x", "y", "residual")
_MOST_PARTS = 256


def is_valid(problem: Conv, samples: int) -> bool:
    return samples * _MOST_PARTS * 4 >= problem.input[0]


def variants(problem: Conv) -> Variants:
    batch = problem.input[0]
    sample = max(operand.size for operand in problem.operands() if operand.name in _BATCHED) // batch
    if sample <= MAX_ELEMENTS < sample * batch:
        parts = -(-batch // (MAX_ELEMENTS // sample))
        yield {"samples": -(-batch // parts)}


def rescues(problem: Conv) -> Variants:
    yield from variants(problem)
    samples = problem.input[0]
    while samples > 1 and samples * _MOST_PARTS > problem.input[0]:
        samples = -(-samples // 4)
        yield {"samples": samples}


def in_parts(problem: Conv, need: int) -> Variants:
    batch = problem.input[0]
    if most := batch * MOST_SCRATCH // need:
        yield {"samples": -(-batch // -(-batch // most))}


def recipe(problem: Conv, samples: int) -> Recipe:
    operands, batch = problem.operands(), problem.input[0]
    names = tuple(operand.name for operand in operands)
    steps = [
        samples * operand.strides[0] * itemsize(operand.dtype) * (operand.name in _BATCHED) for operand in operands
    ]
    sums_parts = problem.direction == "backward_filter"
    calls = []
    for part, start in enumerate(range(0, batch, samples)):
        inner = replace(
            problem,
            input=(min(samples, batch - start), *problem.input[1:]),
            accumulate=problem.accumulate or (sums_parts and part > 0),
            alignment=pointer_alignment(problem.alignment, *steps),
        )
        calls.append(Call(inner, names, tuple(part * step for step in steps)))
    # cuDNN gives a filter gradient in the data's type, so in 16 bits each part's share is rounded before it is added.
    return Recipe(tuple(calls), full_precision=not sums_parts or itemsize(problem.dtype) > 2)
