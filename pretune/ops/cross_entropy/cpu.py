"""Cross entropy in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pretune.backends.interface import Libraries
from pretune.backends.numpy.backend import NumpyLibrary
from pretune.backends.numpy.steps import Array
from pretune.schema.cross_entropy import CrossEntropy
from pretune.schema.plan import NumpyPlan


def _cross_entropy(
    problem: CrossEntropy, logits: Array, target: Array, *rest: Array, ignore_index: float, label_smoothing: float
) -> Any:
    """Arrays are [rows, classes or 1, positions]."""
    weight = rest[0] if problem.weight else np.ones(problem.classes, np.float32)
    target, smoothing = target[:, None], label_smoothing * problem.smoothing
    counts = target != ignore_index
    if (outside := counts & ((target < 0) | (target >= problem.classes))).any():
        raise IndexError(f"Target {target[outside][0]} is out of bounds.")
    target = np.where(counts, target, 0)
    own, others = (1 - smoothing) * weight[target], smoothing / problem.classes * weight[:, None]
    if problem.direction == "backward":
        dloss, stats, *total = rest[problem.weight :]
        highest, log_sum, mass = stats[:, :, None]
        shares = own * (np.arange(problem.classes)[:, None] == target) + others
        return np.where(counts, dloss[:, None] / (total[0] if total else 1), 0) * (
            np.exp(logits - highest - log_sum) * mass - shares
        )
    highest = logits.max(axis=1, keepdims=True)
    log_sum = np.log(np.exp(logits - highest).sum(axis=1, dtype=np.float64, keepdims=True))
    surprise = log_sum - (logits - highest)
    loss = own * np.take_along_axis(surprise, target, axis=1)
    if problem.smoothing:
        loss += (others * surprise).sum(axis=1, keepdims=True)
    loss, stats = np.where(counts, loss, 0), np.stack([highest, log_sum, own + others.sum(dtype=np.float64)])
    if problem.reduction == "mean":
        divisor = (weight[target] * counts).sum(dtype=np.float64)
        return loss.sum() / divisor, stats, divisor
    return loss.sum() if problem.reduction == "sum" else loss, stats


ALGORITHMS: dict[str, Callable[..., Any]] = {"definition": _cross_entropy}
LIBRARIES: Libraries = {NumpyPlan: lambda backend: NumpyLibrary(ALGORITHMS)}
