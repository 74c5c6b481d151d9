"""Checks of single fields, shared by both kinds of problem. Each returns the canonical value."""

import reprlib
from numbers import Integral
from typing import Any

from pretune.schema.dtypes import itemsize
from pretune.schema.errors import ProblemError

MAX_SIZE = 2**31 - 1
MAX_ELEMENTS = 2**40


def whole(field: str, value: Any, least: int = 1, most: int = MAX_SIZE) -> int:
    if type(value) is not int:
        exact = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
        if isinstance(value, bool) or not exact:
            raise ProblemError(field, f"expected a whole number, got {reprlib.repr(value)}")
    if not least <= value <= most:
        raise ProblemError(field, f"must be from {least} to {most}, got {reprlib.repr(value)}")
    return int(value)


def flag(field: str, value: Any) -> bool:
    if value is not True and value is not False:
        raise ProblemError(field, f"expected true or false, got {reprlib.repr(value)}")
    return value


def choice(field: str, value: Any, allowed: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ProblemError(field, f"expected one of {', '.join(allowed)}; got {reprlib.repr(value)}")
    # The listed object itself: msgspec leaves a default out of its bytes only if it is identical.
    return allowed[allowed.index(value)]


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
