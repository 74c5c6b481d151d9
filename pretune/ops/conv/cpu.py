"""Convolutions in NumPy."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from pretune.backends.interface import Libraries
from pretune.backends.numpy.backend import NumpyLibrary
from pretune.backends.numpy.steps import Array, activate, view, working_copy
from pretune.schema.conv import Conv
from pretune.schema.plan import NumpyPlan


def _windows(problem: Conv) -> Iterator[tuple[Any, ...]]:
    """For each filter tap, the slice of the padded input that it meets."""
    for tap in product(*map(range, problem.weight[2:])):
        axes = zip(tap, problem.dilation, problem.stride, problem.output[2:], strict=True)
        yield (..., *(slice(at * gap, at * gap + (size - 1) * step + 1, step) for at, gap, step, size in axes))


def _conv(problem: Conv, first: Array, second: Array, taps_at_once: int) -> Array:
    """Multiply the filter, some taps at a time, with the columns of input that they meet."""
    batch, channels, *size = problem.input
    groups, per_group, pixels = problem.groups, problem.weight[1], prod(problem.output[2:])
    given = dict(zip((operand.name for operand in problem.operands()), (first, second), strict=False))
    padded = (extent + before + after for extent, (before, after) in zip(size, problem.padding, strict=True))
    inside: Any = (
        ...,
        *(slice(before, before + extent) for extent, (before, _) in zip(size, problem.padding, strict=True)),
    )
    x = np.zeros((batch, channels, *padded), first.dtype)
    x[inside] = given.get("x", 0)
    w = given.get("w", np.zeros(problem.weight, first.dtype)).reshape(groups, -1, per_group, prod(problem.weight[2:]))
    y = given.get("y", np.zeros(problem.output, first.dtype)).reshape(batch, groups, -1, pixels)
    windows = list(_windows(problem))
    for start in range(0, len(windows), taps_at_once):
        some = windows[start : start + taps_at_once]
        taps = w[..., start : start + taps_at_once]
        filters = taps.reshape(groups, -1, per_group * len(some))
        if problem.direction == "backward_data":
            columns = (filters.mT @ y).reshape(batch, channels, len(some), *problem.output[2:])
            for tap, window in enumerate(some):
                x[window] += columns[:, :, tap]
            continue
        columns = np.stack([x[window] for window in some], axis=2).reshape(batch, groups, -1, pixels)
        if problem.direction == "forward":
            y += filters @ columns
        else:
            taps[...] = (y @ columns.mT).sum(axis=0).reshape(taps.shape)
    results: dict[str, Array] = {"forward": y.reshape(problem.output), "backward_data": x[inside]}
    return results.get(problem.direction, w.reshape(problem.weight))


def repair(problem: Conv, pointers: Sequence[int]) -> None:
    places = {operand.name: (at, operand) for at, operand in zip(pointers, problem.operands(), strict=True)}
    result = view(*places.pop(problem.result.name))
    if (lost := np.isnan(result)).any():
        given = {name: working_copy(*place) for name, place in places.items()}
        value = _conv(problem, given[problem.sources[0].name], given[problem.sources[1].name], 1)
        value += given["bias"].reshape(-1, *[1] * len(problem.stride)) if problem.bias else 0
        value += given["residual"] if problem.residual == "before_activation" else 0
        value = activate(value, problem.activation, problem.negative_slope)
        result[lost] = (value + given["residual"] if problem.residual == "after_activation" else value)[lost]


ALGORITHMS: dict[str, Callable[[Conv, Array, Array], Array]] = {
    "taps": lambda problem, first, second: _conv(problem, first, second, 1),
    "filter_rows": lambda problem, first, second: _conv(problem, first, second, problem.weight[-1]),
    "im2col": lambda problem, first, second: _conv(problem, first, second, prod(problem.weight[2:])),
}
LIBRARIES: Libraries = {NumpyPlan: lambda backend: NumpyLibrary(ALGORITHMS)}
