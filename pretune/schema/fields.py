"""Checks of single fields, shared by the ops. Each returns the canonical value."""

import reprlib
from math import prod
from numbers import Integral, Real
from typing import Any

from pretune.schema.dtypes import itemsize, storage
from pretune.schema.errors import ProblemError, UnknownChoice
from pretune.schema.tensor import Shape

MAX_SIZE = 2**31 - 1
MAX_ELEMENTS = 2**40
UNSET: tuple[object, ...] = ((), [], None)  # of a field that has a value for each axis


def whole(field: str, value: Any, least: int = 1, most: int = MAX_SIZE) -> int:
    if type(value) is not int:
        exact = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
        if isinstance(value, bool) or not exact:
            raise ProblemError(field, f"expected a whole number, got {reprlib.repr(value)}")
    if not least <= value <= most:
        raise ProblemError(field, f"must be from {least} to {most}, got {reprlib.repr(value)}")
    return int(value)


def real(field: str, value: Any, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, float | Real) or value < least or not value <= most:
        raise ProblemError(field, f"expected a number from {least:g} to {most:g}, got {reprlib.repr(value)}")
    return float(value) + 0.0  # so that -0.0 has the key of 0.0


def flag(field: str, value: Any) -> bool:
    if value is not True and value is not False:
        raise ProblemError(field, f"expected true or false, got {reprlib.repr(value)}")
    return value


def choice(field: str, value: Any, allowed: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise UnknownChoice(field, f"expected one of {', '.join(allowed)}; got {reprlib.repr(value)}")
    # The listed object itself: msgspec leaves a default out of its bytes only if it is identical.
    return allowed[allowed.index(value)]


def stored_dtype(value: Any, allowed: tuple[str, ...]) -> str:
    """For an op that multiplies no matrices, so that tf32 is f32."""
    return choice("dtype", storage(value), allowed)


def wider_dtype(field: str, value: Any, dtype: str) -> str | None:
    """Either "f32" beside 16-bit data, or None for the data's own type."""
    return None if value is None or choice(field, value, tuple(dict.fromkeys(("f32", dtype)))) == dtype else "f32"


def alignment(value: Any, dtype: str) -> int:
    size = whole("alignment", value)
    if size not in (16, 8, 4, 2, 1):
        raise ProblemError("alignment", f"expected 16, 8, 4, 2 or 1 bytes, got {size}")
    return max(size, itemsize(dtype))


def sm_count(value: Any) -> int | None:
    return None if value is None or value == "all" else whole("sm_count", value, most=4096)


def bounded(field: str, elements: int) -> None:
    if elements > MAX_ELEMENTS:
        raise ProblemError(field, f"the tensor spans {elements} elements; the limit is 2^40")


def shape(field: str, value: Any, least_axes: int = 3) -> Shape:
    if not isinstance(value, list | tuple) or not least_axes <= len(value) <= 5:
        raise ProblemError(field, f"expected a list of {least_axes} to 5 sizes, got {reprlib.repr(value)}")
    sizes = tuple(whole(field, size) for size in value)
    bounded(field, prod(sizes))
    return sizes


def per_axis(field: str, value: Any, axes: int, default: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * axes
    if len(value) not in (0, 1, axes):
        raise ProblemError(field, f"expected a number or one per spatial axis ({axes}), got {len(value)}")
    return list(value) if len(value) == axes else [value[0] if value else default] * axes


def padding(pad: Any) -> tuple[int, int]:
    ends = pad if isinstance(pad, list | tuple) else (pad, pad)
    if len(ends) != 2:
        raise ProblemError("padding", f"expected a number or [before, after] for an axis, got {reprlib.repr(pad)}")
    return whole("padding", ends[0], least=0), whole("padding", ends[1], least=0)
