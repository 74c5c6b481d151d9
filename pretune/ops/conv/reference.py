"""The reference of a convolution."""

import numpy as np

from pretune.backends.profiler import Array, Contraction
from pretune.backends.steps import at, counters
from pretune.ops.product_reference import ProductReference
from pretune.ops.reference import Expected, Pointers
from pretune.schema.conv import Conv


class ConvReference(ProductReference[Conv]):
    @property
    def contraction(self) -> Contraction:
        return contraction_of(self.problem)

    def expected(self, pointers: Pointers, points: Array) -> dict[str, Expected]:
        problem = self.problem
        index = np.unravel_index(points, problem.result.shape)
        addends = [self.read(pointers, "bias", index[1:2])] if problem.bias else []
        addends += [self.read(pointers, "residual", index)] if problem.residual == "before_activation" else []
        argument = self.argument(pointers, points, addends)
        value, error = self.activated(argument, problem.activation, problem.negative_slope)
        if problem.residual == "after_activation":
            value = value + self.read(pointers, "residual", index)
        return {problem.result.name: self.rounded(value, error)}


def contraction_of(problem: Conv) -> Contraction:
    operands = {operand.name: operand for operand in problem.operands()}
    samples, groups, rank = problem.input[0], problem.groups, len(problem.stride)
    filters, channels, taps = problem.weight[0] // groups, problem.weight[1], problem.weight[2:]
    kept, summed = {
        "forward": ((samples, groups, filters, *problem.output[2:]), (channels, *taps)),
        "backward_data": ((samples, groups, channels, *problem.input[2:]), (filters, *taps)),
        "backward_filter": ((groups, filters, channels, *taps), (samples, *problem.output[2:])),
    }[problem.direction]
    loops = counters((*kept, *summed))
    scalars, kept_space, summed_space = [*loops[:3], loops[3 + rank]], loops[3 : 3 + rank], loops[4 + rank :]
    order = {"forward": "ngkc", "backward_data": "ngck", "backward_filter": "gkcn"}[problem.direction]
    n, g, k, c = (scalars[order.index(name)] for name in "ngkc")
    pixel, tap = (summed_space, kept_space) if problem.direction == "backward_filter" else (kept_space, summed_space)
    axes = list(zip(pixel, tap, problem.stride, problem.dilation, problem.padding, strict=True))
    w = at(operands["w"], g * filters + k, c, *tap)
    if problem.direction == "backward_data":
        sources = ((p + before - t * gap) / step for p, t, step, gap, (before, _) in axes)
        return Contraction(kept, summed, (at(operands["y"], n, g * filters + k, *sources), w))
    x = at(operands["x"], n, g * channels + c, *(p * step + t * gap - before for p, t, step, gap, (before, _) in axes))
    other = w if problem.direction == "forward" else at(operands["y"], n, g * filters + k, *pixel)
    return Contraction(kept, summed, (x, other))


REFERENCE = ConvReference
