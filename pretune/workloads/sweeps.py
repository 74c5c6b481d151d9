"""One entry that stands for many problems: every combination of its lists and ranges."""

import re
import reprlib
from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

from pretune.schema import fields
from pretune.schema.errors import ProblemError
from pretune.workloads.spellings import KNOWN, form_of

MAX_SWEPT = 100_000  # problems from all the sweeps of one file

_SWEEPABLE = KNOWN - {"op"}
_RANGE = re.compile(r"(\d{1,15}) ?\.\. ?(\d{1,15})(?: ?([:*]) ?(\d{1,15}))?")
_FORMS = 'a range is "1..64", "8..64:8" or "1..64*2", {"from": 8, "to": 64} with "step" or "factor", or "1~64" for all'

Place = tuple[str, int | None]  # a field, and for a shape the axis


class Sweep:
    def __init__(self, entry: dict[str, Any]) -> None:
        self._entry = entry
        self.choices: dict[Place, list[Sequence[Any]]] = {}
        for name, value in entry.items():
            per_axis = form_of(name, entry.get("op")).per_axis
            if per_axis and name in ("input", "weight") and isinstance(value, list) and len(value) <= 5:
                for axis, size in enumerate(value):
                    if type(size) is not int:
                        self._consider((name, axis), size)
            elif type(value) is not int and name in _SWEEPABLE and not per_axis:
                self._consider((name, None), value)

    def too_large(self, reason: str) -> ProblemError:
        swept = ", ".join(dict.fromkeys(name for name, _ in self.choices))
        return ProblemError(swept[:100], f"{reason}; the limit is {MAX_SWEPT:,} for a file's sweeps")

    @property
    def size(self) -> int:
        """How many problems it stands for, without expanding it."""
        return prod(sum(map(len, parts)) for parts in self.choices.values())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for values in product(*([value for part in parts for value in part] for parts in self.choices.values())):
            entry = dict(self._entry)
            for (name, axis), value in zip(self.choices, values, strict=True):
                entry[name] = value if axis is None else [*entry[name][:axis], value, *entry[name][axis + 1 :]]
            yield entry

    def _consider(self, place: Place, value: Any) -> None:
        if value == []:
            raise ProblemError(place[0], "an empty list sweeps nothing")
        if isinstance(value, list):
            self.choices[place] = [_range(place[0], each) or (each,) for each in value]
        elif values := _range(place[0], value):
            self.choices[place] = [values]


def _range(field: str, value: Any) -> Sequence[int] | None:
    """The values of a range, with both ends included, or None for what is not written as one."""
    if isinstance(value, dict):
        if "between" in value:  # a range of every size is one problem
            return None
        if set(value) - {"step"} != {"from", "to"} and set(value) != {"from", "to", "factor"}:
            raise ProblemError(field, f"{_FORMS}; got {reprlib.repr(value)}")
        multiply = "factor" in value
        numbers = [value["from"], value["to"], value.get("factor", value.get("step", 1))]
    elif isinstance(value, str) and value[:1].isdigit():
        if not (written := _RANGE.fullmatch(value)):
            raise ProblemError(field, f"{reprlib.repr(value)} is neither a number nor a range; {_FORMS}")
        multiply = written[3] == "*"
        numbers = [int(number) for number in (written[1], written[2], written[4] or 1)]
    else:
        return None
    first, last, by = (fields.whole(field, number, 0, fields.MAX_ELEMENTS) for number in numbers)
    if first > last or by < 1 + multiply or (multiply and not first):
        raise ProblemError(field, f"the range {reprlib.repr(value)} never gets from its first value to its last")
    if multiply:
        return [size for power in range(41) if (size := first * by**power) <= last]
    return range(first, last + 1, by)
