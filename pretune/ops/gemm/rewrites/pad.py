"""Pad a GEMM's sizes with zeros, and its leading dimensions, to whole vectors: the fast kernels need both."""

from typing import Any

from msgspec.structs import replace

from pretune.backends.staging import VECTOR_BYTES, IndexMap, Variants, by_name, same_indices, staged
from pretune.backends.steps import Recipe
from pretune.schema.dtypes import itemsize
from pretune.schema.gemm import Gemm
from pretune.schema.tensor import Operand, round_up

_CACHE_LINE_BYTES = 128


def is_valid(problem: Gemm, row_bytes: int) -> bool:
    return row_bytes in (VECTOR_BYTES, _CACHE_LINE_BYTES)


def variants(problem: Gemm) -> Variants:
    yield from rescues(problem)
    if problem != _inner(problem, VECTOR_BYTES) != _inner(problem, _CACHE_LINE_BYTES):
        yield {"row_bytes": _CACHE_LINE_BYTES}


def rescues(problem: Gemm) -> Variants:
    if problem != _inner(problem, VECTOR_BYTES):
        yield {"row_bytes": VECTOR_BYTES}


def recipe(problem: Gemm, row_bytes: int) -> Recipe:
    inner = _inner(problem, row_bytes)
    outers, inners = by_name(problem), by_name(inner)
    moved = [name for name in "abd" if inners[name] != outers[name]]
    return staged(problem, inner, {name: _whole_rows(outers[name], inners[name]) for name in moved})


def _whole_rows(outer: Operand, inner: Operand) -> IndexMap:
    """IndexMap up to the inner leading dimension: filling the gaps too keeps the stores wide."""
    (batch, rows, columns), (_, down, across) = inner.shape, inner.strides
    return same_indices(outer, inner._replace(shape=(batch, rows, down) if across == 1 else (batch, across, columns)))


def is_aligned(matrix: Operand) -> bool:
    steps = (stride for stride, extent in zip(matrix.strides, matrix.shape, strict=True) if extent > 1 and stride != 1)
    return all(step * itemsize(matrix.dtype) % VECTOR_BYTES == 0 for step in steps)


def _inner(problem: Gemm, row_bytes: int) -> Gemm:
    outers = by_name(problem)
    axes = {"a": "km" if problem.trans_a else "mk", "b": "nk" if problem.trans_b else "kn", "d": "mn"}  # as stored
    size = {axis: getattr(problem, axis) for axis in "mnk"}
    for along in [stored[1] for stored in axes.values()]:
        size[along] = round_up(size[along], VECTOR_BYTES // itemsize(problem.dtype))
    fields: dict[str, Any] = dict(size)
    for name, stored in axes.items():
        grew = any(size[axis] != getattr(problem, axis) for axis in stored)
        if grew or not is_aligned(outers[name]) or problem.alignment < VECTOR_BYTES:
            fields[f"ld{name}"] = round_up(size[stored[1]], row_bytes // itemsize(outers[name].dtype))
            fields[f"stride_{name}"] = 0 if getattr(problem, f"stride_{name}") == 0 else None
    return replace(problem, alignment=VECTOR_BYTES, **fields)
