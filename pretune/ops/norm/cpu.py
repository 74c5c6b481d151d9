"""Norms in NumPy, on tensors as [samples, groups, a group's channels, pixels]."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pretune.backends.interface import Libraries
from pretune.backends.numpy.backend import NumpyLibrary
from pretune.backends.numpy.steps import Array
from pretune.schema.norm import Norm
from pretune.schema.plan import NumpyPlan


def _norm(problem: Norm, *read: Array, eps: float, momentum: float) -> tuple[Any, ...]:
    given: dict[str, Any] = dict(
        zip((each.name for each in problem.operands() if each.role != "out"), read, strict=True)
    )
    batch, channels = problem.input[:2]
    groups = 1 if problem.by_rows else problem.groups or channels
    axes = (0, 3) if problem.kind == "batch" else (2, 3)

    def average(values: Array) -> Any:
        return values.mean(axes, np.float64, keepdims=True)

    for name, values in given.items():
        by_sample = (batch, groups, channels // groups, -1) if name in ("x", "dy") else (-1, groups, 1, 1)
        given[name] = values.reshape((1, groups, -1, 1) if name in ("weight", "bias") else by_sample)
    x, weight = given["x"], given.get("weight", 1)
    mean, rstd, running = given.get("mean", 0), given.get("rstd"), []
    if not problem.training:
        mean, rstd = given["running_mean"], (given["running_var"] + eps) ** -0.5
    elif rstd is None:
        mean = 0 if problem.kind == "rms" else average(x)
        variance = average((x - mean) ** 2)
        rstd = (variance + eps) ** -0.5
        if problem.updates_running:
            unbiased = variance * x.size / (x.size - channels)
            pairs = ((given["running_mean"], mean), (given["running_var"], unbiased))
            running = [(1 - momentum) * old + momentum * new for old, new in pairs]
    normal = (x - mean) * rstd
    if problem.direction == "forward":
        return normal * weight + given.get("bias", 0), *[mean] * (problem.kind != "rms"), rstd, *running
    dy = given["dy"]
    slope = dy * weight
    if problem.training:
        slope = slope - normal * average(slope * normal) - (0 if problem.kind == "rms" else average(slope))
    terms = [dy * normal] * problem.weight + [dy] * problem.has_bias
    return slope * rstd, *(each.sum((0, 3), np.float64) for each in terms if not problem.frozen)


ALGORITHMS: dict[str, Callable[..., Any]] = {"definition": _norm}
LIBRARIES: Libraries = {NumpyPlan: lambda backend: NumpyLibrary(ALGORITHMS)}
