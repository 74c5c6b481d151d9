"""Find out whether an infinity in a plan's input reaches results that do not depend on it.

Plans that multiply by added zeros, or that transform tiles as Winograd and FFT do, turn it into NaN nearby. An
activation written as a maximum does the opposite, and turns NaN into a number.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from pretune.backends.profiler import Array, Launch
from pretune.ops.reference import indices_of
from pretune.schema.dtypes import itemsize, numpy_dtype
from pretune.schema.tensor import Operand, Shape, is_apart
from pretune.search.measure.arena import Arena

_MOST_CHANGED = 1 << 18
_MOST_RECOMPUTED = 256
_CLEARLY = 0.125  # results are near 1, and sums in another order move them far less


def find_spreading(arena: Arena, launch: Launch, clean: Mapping[str, int]) -> str | None:
    """How the plan spreads one, if it does. `clean` holds its outputs for the arena's own inputs."""
    reference = arena.reference
    for factor in reference.factors:
        own = [extent if stride else 1 for extent, stride in zip(factor.shape, factor.strides, strict=True)]
        for element in _elements(factor.shape) if is_apart(own, factor.strides) else ():  # else one stands for several
            with _set_to(np.inf, arena, factor, element), np.errstate(all="ignore"):
                launch()
                changed = _changed(arena, clean, _MOST_CHANGED)
                stray = int(np.count_nonzero(~reference.depends_on(factor.name, element, changed)))
                if not stray and factor == reference.factors[0]:  # an infinite weight may meet the padding's zeros
                    found, right = _after_epilogue(arena, tuple(axis[:_MOST_RECOMPUTED] for axis in changed))
                    stray = int(np.count_nonzero(np.isfinite(right) & ~np.isfinite(found)))
            if stray:
                return f"an infinity in {factor.name}{list(element)} reaches {stray} results that it should not"
    return _find_lost_nan(arena, launch, clean) if arena.problem.fused else None


def _find_lost_nan(arena: Arena, launch: Launch, clean: Mapping[str, int]) -> str | None:
    """It is put into the weights, of which some result reads every one."""
    weights = arena.reference.factors[1]
    with _set_to(np.nan, arena, weights, _elements(weights.shape)[0]), np.errstate(all="ignore"):
        launch()
        found, right = _after_epilogue(arena, _changed(arena, clean, _MOST_RECOMPUTED))
    lost = np.count_nonzero(np.isnan(right) & ~np.isnan(found))
    return f"its activation turns {lost} NaNs into numbers" if lost else None


def _changed(arena: Arena, clean: Mapping[str, int], most: int) -> tuple[Array, ...]:
    result = arena.problem.result
    pointers = arena.pointers[result.name], clean[result.name]
    return indices_of(result, arena.profiler.suspects(*pointers, result, _CLEARLY, _CLEARLY, most))


def _elements(shape: Shape) -> list[Shape]:
    """Inside the tensor, in its last corner, and at a row's end: there tiles hang over and windows stop short."""
    middle, last = tuple(size // 2 for size in shape), tuple(size - 1 for size in shape)
    return list(dict.fromkeys((middle, last, (*middle[:-1], last[-1]))))


def _after_epilogue(arena: Arena, index: tuple[Array, ...]) -> tuple[Array, Array]:
    """The results there and the right ones, if an activation may have made infinities finite again."""
    reference, result = arena.reference, arena.problem.result
    if not (arena.problem.fused and len(index[0])):
        return np.zeros(0), np.zeros(0)
    found = reference.read(arena.pointers, result.name, index)
    arena.reset_outputs()
    return found, reference.expected(arena.pointers, np.ravel_multi_index(index, result.shape))[result.name].values


@contextmanager
def _set_to(value: float, arena: Arena, factor: Operand, element: Shape) -> Iterator[None]:
    """That element has the value inside, or NaN in a type that has no infinity. The outputs are reset afterwards."""
    profiler, cell = arena.profiler, Operand(factor.name, factor.dtype, (1,), (1,))
    at = arena.pointers[factor.name] + int(np.dot(element, factor.strides)) * itemsize(factor.dtype)
    before = profiler.gather(at, factor.dtype, np.zeros(1, int))
    profiler.fill(at, cell, np.array([value]).astype(numpy_dtype(factor.dtype)))
    try:
        yield
    finally:
        profiler.fill(at, cell, before.astype(numpy_dtype(factor.dtype)))
        arena.reset_outputs()
