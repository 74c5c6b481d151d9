"""Attention in float64 for the heads that share one head of keys, with how far rounding may move each value."""

from math import sqrt
from typing import NamedTuple

import numpy as np

from pretune.backends.profiler import Array
from pretune.ops.reference import ROUNDOFF, Expected
from pretune.schema.attention import Attention

_ROUNDINGS = 5  # of the root of the sum of the terms' squares: about ten standard deviations


class HeadGroup(NamedTuple):
    """The queries of all the group's heads are the rows of one matrix."""

    q: Array
    k: Array
    v: Array
    dy: Array | None


class Pairs(NamedTuple):
    """Some rows and keys: what is added to their scores, and what dropout multiplies their weights by."""

    bias: Array
    kept: Array | float


def along_rows(problem: Attention, group: HeadGroup, rows: Array, pairs: Pairs) -> dict[str, Expected]:
    """y, and in training stats and dq. A row that is all masked has NaN for its stats."""
    scores = group.q[rows] @ group.k.T * problem.factor + pairs.bias
    hidden = np.isneginf(scores).all(axis=1, keepdims=True)
    highest = np.where(hidden, 0, scores.max(axis=1, keepdims=True))
    stats = highest + np.log(np.exp(scores - highest).sum(axis=1, keepdims=True) + hidden)
    weights = np.exp(scores - stats)
    found = {"y": _product(problem, weights * pairs.kept, weights * pairs.kept, group.v)}
    if group.dy is not None:
        slack = _accumulated(problem, problem.keys) * (4 + np.abs(stats))
        found["stats"] = Expected(np.where(hidden, np.nan, stats), slack)
        slopes = _slopes(problem, weights, pairs, group.dy[rows], found["y"].values, group.v)
        found["dq"] = _product(problem, *slopes, group.k)
    return found


def along_keys(
    problem: Attention, group: HeadGroup, keys: Array, pairs: Pairs, y: Array, stats: Array
) -> dict[str, Expected]:
    """dk and dv. They depend on every row's sums, which are the plan's own: `along_rows` vouches for those."""
    assert group.dy is not None
    with np.errstate(all="ignore"):
        weights = np.exp(group.q @ group.k[keys].T * problem.factor + pairs.bias - stats)
    weights[np.isneginf(pairs.bias)] = 0
    slopes, sizes = _slopes(problem, weights, pairs, group.dy, y, group.v[keys])
    kept = (weights * pairs.kept).T
    return {"dk": _product(problem, slopes.T, sizes.T, group.q), "dv": _product(problem, kept, kept, group.dy)}


def _slopes(problem: Attention, weights: Array, pairs: Pairs, dy: Array, y: Array, v: Array) -> tuple[Array, Array]:
    """The gradient of q k^T, and the size of what cancels in it."""
    each, mean = dy @ v.T * pairs.kept, (dy * y).sum(axis=1, keepdims=True)
    sizes = np.abs(each) + np.abs(mean) + 2 * np.linalg.norm(dy * y, axis=1, keepdims=True)
    return weights * (each - mean) * problem.factor, weights * sizes * abs(problem.factor)


def _product(problem: Attention, left: Array, sizes: Array, right: Array) -> Expected:
    """A kernel rounds `left` to the problem's type before it multiplies."""
    values, squares = left @ right, right**2
    share = _ROUNDINGS * (ROUNDOFF[problem.dtype] + _accumulated(problem, len(right)))
    tolerance = share * np.sqrt(sizes**2 @ squares) + share / 2 * np.abs(values)
    if problem.dtype == "f16":  # small weights are subnormal
        tolerance += 2.0**-24 * (1 + 2 * max(1, abs(problem.factor)) * np.sqrt((sizes > 0) @ squares))
    return Expected(values, tolerance)


def _accumulated(problem: Attention, terms: int) -> float:
    """The relative error of a weight, and of a sum of that many, in the type that arithmetic is done in."""
    return ROUNDOFF["f64" if problem.dtype == "f64" else "f32"] * (32 + 4 * sqrt(problem.head_dim) + 2 * sqrt(terms))
