"""Resizing in NumPy, one axis at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pretune.backends.interface import Libraries
from pretune.backends.numpy.backend import NumpyLibrary
from pretune.backends.numpy.steps import Array
from pretune.schema.plan import NumpyPlan
from pretune.schema.resize import Resize


def _taps(problem: Resize, axis: int) -> list[tuple[Array, Any]]:
    """For each element of y along a spatial axis: an element of x, and its weight."""
    last, step = problem.input[2 + axis] - 1, np.float32(problem.steps[axis])
    centre = 0 if problem.mode == "nearest" or problem.align_corners else 0.5
    at = (np.arange(problem.output[2 + axis], dtype=np.float32) + centre) * step
    if problem.mode != "linear":
        return [(np.minimum(at.astype(int), last), np.float32(1))]
    at = np.maximum(at - centre, 0)
    before = np.minimum(at.astype(int), last)
    share = (at - before).astype(np.float32)
    return [(before, 1 - share), (np.minimum(before + 1, last), share)]


def _resize(order: int, problem: Resize, values: Array) -> Array:
    for axis in range(len(problem.input) - 2)[::order]:
        source = np.moveaxis(values, 2 + axis, -1)
        sizes = problem.output if problem.direction == "forward" else problem.input
        values = np.zeros((*source.shape[:-1], sizes[2 + axis]), source.dtype)
        for places, weights in _taps(problem, axis):
            if problem.direction == "forward":
                values += source[..., places] * weights
            else:
                np.add.at(values.T, places, (source * weights).T)
        values = np.moveaxis(values, -1, 2 + axis)
    return values


ALGORITHMS: dict[str, Callable[..., Any]] = {"inner_first": partial(_resize, -1), "outer_first": partial(_resize, 1)}
LIBRARIES: Libraries = {NumpyPlan: lambda backend: NumpyLibrary(ALGORITHMS)}
