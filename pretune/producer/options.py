"""Checks of the values that a program gives a producer. Each returns the plain value, or raises BadInput."""

import reprlib
import sys
from collections.abc import Iterable
from contextlib import suppress
from numbers import Real
from typing import Any

from pretune.schema.errors import BadInput


def amount(option: str, value: Any, unit: str, most: float = sys.float_info.max) -> float:
    with suppress(OverflowError):
        if isinstance(value, Real) and 0 <= float(value) <= most:
            return float(value)
    raise BadInput(f"{option}: expected a number of {unit}, got {reprlib.repr(value)}")


def switch(option: str, value: Any) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise BadInput(f"{option}: expected True or False, got {reprlib.repr(value)}")
    return bool(value)


def names(option: str, value: Any) -> list[str]:
    listed = (
        [] if value is None else [*value] if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    )
    if not all(isinstance(each, str) for each in listed):
        raise BadInput(f"{option}: expected a name or a list of names, got {reprlib.repr(value)}")
    return listed
