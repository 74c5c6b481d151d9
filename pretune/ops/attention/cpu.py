"""Attention in NumPy: on all keys at once, or block by block with a running maximum and sum."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from pretune.backends.interface import Libraries
from pretune.backends.numpy.backend import NumpyLibrary
from pretune.backends.numpy.steps import Array
from pretune.schema.attention import Attention
from pretune.schema.plan import NumpyPlan

_BLOCK = 64


def _blocks(
    problem: Attention, at_once: int | None, given: dict[str, Array]
) -> Iterator[tuple[slice, Array, Array, Array, Any]]:
    """Some keys: their place, k and v for each head of q, their masked scores, and what dropout multiplies them by."""
    group, rows = problem.heads // problem.key_heads, np.arange(problem.q_len)[:, None]
    for start in range(0, problem.keys, at_once or problem.keys):
        some = slice(start, start + (at_once or problem.keys))
        k, v = (np.repeat(given[name][:, :, some], group, axis=1) for name in "kv")
        scores = given["q"] @ k.swapaxes(2, 3) * problem.factor
        if problem.causal:
            scores = np.where(np.arange(problem.keys)[some] <= rows, scores, -np.inf)
        elif problem.mask == "bool":
            scores = np.where(given["mask"][..., some], scores, -np.inf)
        elif problem.mask == "additive":
            scores = scores + given["mask"][..., some]
        kept: Any = 1
        if problem.dropout:
            draws = np.random.default_rng([start, int(given["seed"][0]) % 2**64]).random(scores.shape)
            kept = (draws >= problem.dropout).astype(scores.dtype) / (1 - problem.dropout)
        yield some, k, v, scores, kept


def _named(problem: Attention, number: int, sources: tuple[Array, ...]) -> dict[str, Array]:
    return {operand.name: values for operand, values in zip(problem.passes()[number], sources, strict=False)}


def _forward(at_once: int | None, problem: Attention, *sources: Array) -> Any:
    y = np.zeros(problem.shape_of("y"), sources[0].dtype)
    total = np.zeros_like(y[..., :1])
    highest = total + np.finfo(y.dtype).min
    for _, _, v, scores, kept in _blocks(problem, at_once, _named(problem, 0, sources)):
        before, highest = highest, np.maximum(highest, scores.max(axis=3, keepdims=True))
        weights, fading = np.exp(scores - highest), np.exp(before - highest)
        total, y = total * fading + weights.sum(axis=3, keepdims=True), y * fading + (weights * kept) @ v
    total[total == 0] = 1
    return (y / total, (highest + np.log(total))[..., 0]) if problem.training else y / total


def _backward(at_once: int | None, problem: Attention, *sources: Array) -> Any:
    given = _named(problem, 1, sources)
    dy, (dq, dk, dv) = given["dy"], (np.zeros_like(given[name]) for name in "qkv")
    mean = (dy * given["y"]).sum(axis=3, keepdims=True)

    def over_group(values: Array) -> Any:
        return values.reshape(problem.batch, problem.key_heads, -1, *values.shape[2:]).sum(axis=2)

    for some, k, v, scores, kept in _blocks(problem, at_once, given):
        weights = np.exp(scores - given["stats"][..., None])
        slopes = weights * (dy @ v.swapaxes(2, 3) * kept - mean) * problem.factor
        dq += slopes @ k
        dk[:, :, some] = over_group(slopes.swapaxes(2, 3) @ given["q"])
        dv[:, :, some] = over_group((weights * kept).swapaxes(2, 3) @ dy)
    return dq, dk, dv


ALGORITHMS: dict[str, tuple[Callable[..., Any], ...]] = {
    name: (partial(_forward, at_once), partial(_backward, at_once))
    for name, at_once in (("blocks", _BLOCK), ("scores", None))
}
LIBRARIES: Libraries = {NumpyPlan: lambda backend: NumpyLibrary(ALGORITHMS)}
