"""Compute the plain convolution, then do all that follows it in one kernel."""

from math import prod

from pretune.backends.staging import Nesting, Variants
from pretune.backends.steps import Call, Finish, Recipe
from pretune.schema.conv import Conv
from pretune.schema.tensor import Operand, packed_strides

NESTING = Nesting(at_once=True)


def is_valid(problem: Conv) -> bool:
    return True


def variants(problem: Conv) -> Variants:
    if problem.fused or problem.accumulate:
        yield {}


rescues = variants


def recipe(problem: Conv) -> Recipe:
    (first, second), result = problem.sources, problem.result
    batch, channels, pixels = *result.shape[:2], prod(result.shape[2:])
    last = problem.layout == "channels_last" or pixels == 1
    shape = (1, batch * pixels, channels) if last else (batch, channels, pixels)
    if not problem.bias:
        shape = (1, 1, result.size)

    def matrix(name: str) -> Operand:
        return Operand(name, result.dtype, shape, packed_strides(shape))

    product = matrix("product" if problem.accumulate else result.name)
    residual = {problem.residual: matrix("residual")}
    finish = Finish(
        product,
        matrix(result.name),
        problem.alignment,
        before=matrix(result.name) if problem.accumulate else residual.get("before_activation"),
        bias=Operand("bias", result.dtype, shape, (0, 0, 1) if last else (0, 1, 0)) if problem.bias else None,
        after=residual.get("after_activation"),
        activation=problem.activation,
        negative_slope=problem.negative_slope,
    )
    call = Call(problem.plain(), (first.name, second.name, product.name), (0, 0, 0))
    return Recipe((call, finish), (product,) if problem.accumulate else ())
