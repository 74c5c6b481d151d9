"""What a problem's outputs must be at chosen points, in float64, and by how much rounding may move them."""

from collections.abc import Mapping
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from pretune.backends.numpy.steps import activate, gelu_slope
from pretune.backends.steps import at, counters
from pretune.schema.conv import Conv
from pretune.schema.dtypes import FP8
from pretune.schema.gemm import EPILOGUES, Gemm
from pretune.schema.problem import Problem
from pretune.schema.tensor import Operand, Shape
from pretune.search.measure.profiler import Array, Contraction, Profiler

ROUNDOFF = {"f16": 2.0**-11, "bf16": 2.0**-8, "f32": 2.0**-24, "f64": 2.0**-53}
_FAST_MATH = 2.0**-9  # the libraries use the hardware's approximate tanh and exp
_MOST_POINTS, _LEAST_POINTS = 1 << 15, 1 << 7


class Expected(NamedTuple):
    values: Array
    tolerance: Array

    def admits(self, found: Array) -> Array:
        close: Array = np.abs(found - self.values) <= self.tolerance
        return close


class Outcome(NamedTuple):
    result: Expected
    argument: Expected  # of the activation, which is what aux outputs hold


def product_of(problem: Problem) -> Contraction:
    """The problem's definition. The kept loops run over the result in row-major order."""
    operands = {operand.name: operand for operand in problem.operands()}
    if isinstance(problem, Gemm):
        batch, row, column, k = counters(range(4))
        factors = (at(operands["a"], batch, row, k), at(operands["b"], batch, k, column))
        return Contraction((problem.batch, problem.m, problem.n), (problem.k,), factors)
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


def choose_points(shape: Shape, terms_per_point: int, budget: int) -> Array:
    """Every point if the budget allows. Else the corners, a random sample, and as many again on the edges."""
    count = min(_MOST_POINTS, max(_LEAST_POINTS, budget // terms_per_point))
    if prod(shape) <= count:
        return np.arange(prod(shape))
    rng, last = np.random.default_rng(0), np.array(shape)[:, None] - 1
    indices = rng.integers(last + 1, size=(len(shape), count))
    edges = indices[:, ::2]
    edges[...] = np.where(rng.random(edges.shape) < 0.5, last * rng.integers(2, size=edges.shape), edges)
    corners = np.indices([2] * len(shape)).reshape(len(shape), -1) * last
    points: Array = np.unique(np.ravel_multi_index(tuple(np.hstack([corners, indices])), shape))
    return points


def offsets_of(operand: Operand, indices: tuple[Array, ...]) -> Array:
    offsets: Array = np.array(operand.strides) @ np.array(indices)
    return offsets


def summing_error(problem: Problem, result_dtype: str, terms: int) -> float:
    """The error allowed in a sum, as a share of the root of the sum of its terms' squares."""
    accumulator = ROUNDOFF["f64" if problem.dtype == "f64" else "f32"]
    error = accumulator * (1024 + 4 * sqrt(terms))  # room for Winograd and FFT, and still a fifth of TF32's error
    error += 8 * ROUNDOFF[result_dtype]  # split sums may be stored in the result's type
    if problem.dtype not in ("f32", "f64"):
        error += terms * 2.0**-26  # tensor cores truncate as they accumulate, so this part does not average out
    return error + (2.0**-7 if problem.dtype == "tf32" else 2.0**-8 if problem.dtype in FP8 else 0)


def outcome(profiler: Profiler, problem: Problem, pointers: Mapping[str, int], points: Array) -> Outcome:
    """The reference at row-major points of the result. An accumulated output must hold its starting values."""
    operands = {operand.name: operand for operand in problem.operands()}
    result, product = problem.operands()[2], product_of(problem)
    index = np.unravel_index(points, result.shape)

    def read(name: str, *indices: Array) -> Array:
        return profiler.gather(pointers[name], operands[name].dtype, offsets_of(operands[name], indices or index))

    value, norm = profiler.contract(product, pointers, points)
    if problem.dtype in FP8:
        scale = read("scale_a", np.zeros(1, int)) * read("scale_b", np.zeros(1, int))
        value, norm = value * scale, norm * scale
    roundoff = ROUNDOFF[result.dtype]
    # Transforms spread error over neighbours, so a point with few or small terms is allowed the typical point's.
    error = summing_error(problem, result.dtype, prod(product.summed)) * np.maximum(norm, max(norm.mean(), 0.25))
    conv = problem if isinstance(problem, Conv) else None
    addends = [read(result.name)] if problem.accumulate else []
    addends += [read("bias", index[1 if conv else 2])] if "bias" in operands else []
    addends += [read("residual")] if conv and conv.residual == "before_activation" else []
    for addend in addends:
        error = error + roundoff * (np.abs(value) + np.abs(addend))
        value = value + addend
    argument = Expected(value, error + 2 * roundoff * np.abs(value))
    activation = problem.activation if isinstance(problem, Conv) else EPILOGUES[problem.epilogue].activation
    slope = conv.negative_slope if conv else 0.0
    error = argument.tolerance * max(1.2, abs(slope))
    if activation not in ("identity", "relu", "leaky_relu", "drelu") and problem.dtype != "f64":
        error = error + _FAST_MATH * (1 + 2 * np.abs(value))
    if activation == "drelu":
        value = value * mask_bits(profiler, pointers["aux"], operands["aux"], index)
    elif activation == "dgelu":
        value = value * gelu_slope(read("aux"))
    else:
        value = activate(value, activation, slope)
    if conv and conv.residual == "after_activation":
        value = value + read("residual")
    return Outcome(Expected(value, error + 2 * roundoff * np.abs(value)), argument)


def bias_gradient(profiler: Profiler, problem: Gemm, pointers: Mapping[str, int], points: Array) -> Expected:
    """The reference at row-major points of bias_grad. That of D is summed from D as it stands, so check D first."""
    name = EPILOGUES[problem.epilogue].gradient_of
    source = next(operand for operand in problem.operands() if operand.name == name)
    batch, kept, summed = counters(range(3))
    access, (batches, length, terms) = at(source, batch, kept, summed), source.shape
    if name != "a":
        access, (batches, terms, length) = at(source, batch, summed, kept), source.shape
    value, norm = profiler.contract(Contraction((batches, length), (terms,), (access,)), pointers, points)
    return Expected(value, summing_error(problem, problem.result_dtype, terms) * (norm + np.abs(value)))


def mask_bits(profiler: Profiler, pointer: int, mask: Operand, index: tuple[Array, ...]) -> Array:
    batch, row, column = index
    bits: Array = (
        profiler.gather(pointer, "u8", offsets_of(mask, (batch, row, column // 8))).astype(int) >> column % 8 & 1
    )
    return bits
