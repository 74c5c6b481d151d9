"""A convolution's window and sizes in three axes, as the kernels that take any rank are given them."""

import struct

from pretune.backends.program import Scalar
from pretune.schema.conv import Conv


def solid(values: tuple[int, ...], missing: int) -> tuple[int, ...]:
    """For depth, height and width."""
    return (missing, missing, *values)[-3:]


def window(problem: Conv) -> dict[str, tuple[int, ...]]:
    return {
        "TAPS": solid(problem.weight[2:], 1),
        "STRIDE": solid(problem.stride, 1),
        "DILATION": solid(problem.dilation, 1),
        "PAD": solid(tuple(before for before, _ in problem.padding), 0),
    }


def sizes_argument(problem: Conv) -> Scalar:
    """The batch, then the input's sizes, then the output's."""
    return Scalar(struct.pack("7i", problem.input[0], *solid(problem.input[2:], 1), *solid(problem.output[2:], 1)))
