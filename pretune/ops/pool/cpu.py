"""Pooling in NumPy, on tensors whose spatial axes are flattened."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from pretune.backends.interface import Libraries
from pretune.backends.numpy.backend import NumpyLibrary
from pretune.backends.numpy.steps import Array
from pretune.schema.plan import NumpyPlan
from pretune.schema.pool import Pool
from pretune.schema.tensor import ceil_div


def _windows(problem: Pool) -> tuple[Array, Array]:
    """For each tap and output, its pixel of x or -1 for none; and for each output, what its sum is divided by."""
    pixels, counts = np.zeros((1, 1), int), []
    for axis, (size, outputs, window) in enumerate(
        zip(problem.input[2:], problem.output[2:], problem.taps, strict=True)
    ):
        taps, output = np.arange(window)[:, None], np.arange(outputs)
        if problem.size:
            at = taps + output * size // outputs
            inside = at * outputs < (output + 1) * size
        else:
            at = taps + output * problem.stride[axis] - problem.padding[axis][0]
            inside = (at >= 0) & (at < size)
        counts.append((at < size + problem.padding[axis][1] if problem.count_padding else inside).sum(axis=0))
        earlier, at, inside = pixels[:, None, :, None], at[:, None], inside[:, None]
        pixels = np.where((earlier >= 0) & inside, earlier * size + at, -1).reshape(len(pixels) * window, -1)
    return pixels, reduce(np.multiply.outer, counts).ravel()


def _pool(taps_at_once: int | None, problem: Pool, source: Array, indices: Array | None = None) -> Any:
    (pixels, counts), rows = _windows(problem), prod(problem.input[:2])
    groups = np.array_split(pixels, ceil_div(len(pixels), taps_at_once or len(pixels)))
    source = source.reshape(rows, -1)
    if problem.direction == "backward":
        x = np.zeros((rows, prod(problem.input[2:]) + 1), source.dtype)  # the last pixel takes what falls outside
        if indices is not None:
            np.add.at(x, (np.arange(rows)[:, None], indices.reshape(rows, -1)), source)
        for taps in groups if indices is None else ():
            np.add.at(x, (np.arange(rows)[:, None, None], taps), (source / counts)[:, None])
        return x[:, :-1].reshape(problem.input)
    x = np.pad(source, ((0, 0), (0, 1)), constant_values=-np.inf if problem.mode == "max" else 0)
    if problem.mode == "average":
        return (sum(x[:, taps].sum(axis=1) for taps in groups) / counts).reshape(problem.output)
    outputs = np.arange(pixels.shape[1])
    places = np.tile(pixels[(pixels >= 0).argmax(axis=0), outputs], (rows, 1))
    y = np.take_along_axis(x, places, axis=1)
    for taps in groups:
        values = x[:, taps]
        best, last_nan = values.max(axis=1), len(taps) - 1 - np.isnan(values[:, ::-1]).argmax(axis=1)
        wins = (best > y) | np.isnan(best)
        y = np.where(wins, np.take_along_axis(values, values.argmax(axis=1)[:, None], axis=1)[:, 0], y)
        places = np.where(wins, taps[np.where(np.isnan(best), last_nan, values.argmax(axis=1)), outputs], places)
    return y.reshape(problem.output), places.reshape(problem.output)


ALGORITHMS: dict[str, Callable[..., Any]] = {"taps": partial(_pool, 1), "windows": partial(_pool, None)}
LIBRARIES: Libraries = {NumpyPlan: lambda backend: NumpyLibrary(ALGORITHMS)}
