"""A problem's fields with {"between": [a, b]} in place of sizes, as the spans that cover them all."""

import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from pretune.schema import fields
from pretune.schema.box import Box
from pretune.schema.errors import ProblemError
from pretune.schema.family import Exact, Family, Span, families
from pretune.schema.operation import Place
from pretune.schema.tensor import Shape, round_up

_AT_EACH_END = 4  # the canonical form changes with a size only at 1, and with its remainder by a stride


def is_between(value: Any) -> bool:
    """Whether it is written as a range, or is a shape that holds one."""
    return any(isinstance(each, dict) and "between" in each for each in _items(value))


def ends(field: str, value: Mapping[str, Any]) -> tuple[int, int]:
    pair = value["between"]
    if len(value) > 1 or not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ProblemError(field, f'a range is {{"between": [1, 8192]}}, or "1~8192"; got {reprlib.repr(value)}')
    low, high = (fields.whole(field, size, most=fields.MAX_ELEMENTS) for size in pair)
    if low > high:
        raise ProblemError(field, f"the range from {low} to {high} is empty; give the smaller size first")
    return low, high


def near_ends(low: int, high: int, step: int = 1) -> list[int]:
    sizes = range(round_up(low, step), high + 1, step)
    return sorted({*sizes[:_AT_EACH_END], *sizes[-_AT_EACH_END:]})


def spans(kind: type[Exact], given: Mapping[str, Any]) -> list[Exact | Span]:
    """The widest first."""
    ranges: dict[Place, tuple[int, int]] = {}
    for name, value in given.items():
        for axis, size in enumerate(_items(value)):
            if isinstance(size, dict) and "between" in size:
                ranges[name, None if size is value else axis] = ends(name, size)
    for name, place in ranges.keys() - kind.may_vary:
        allowed = (field if at is None else f"{field}[{at}]" for field, at in kind.may_vary)
        what = "it" if place is None else f"axis {place}"
        raise ProblemError(name, f"{what} cannot be a range, only a sweep; a range is for {', '.join(sorted(allowed))}")

    def at(sizes: Iterable[int]) -> Exact:
        entry = dict(given)
        for (name, axis), size in zip(ranges, sizes, strict=True):
            entry[name] = size if axis is None else [*entry[name][:axis], size, *entry[name][axis + 1 :]]
        return kind(**entry)

    largest = at(high for _, high in ranges.values())
    varying = {place for place, (low, high) in ranges.items() if low < high}
    if (rank := len(getattr(largest, "input", ()))) < len(given.get("input", ())):  # axes were merged or dropped
        smallest = at(low for low, _ in ranges.values())
        if len(getattr(smallest, "input", ())) == rank:
            axes = tuple(("input", axis) for axis in range(rank))
            varying = {axis for axis in axes if smallest.sizes((axis,)) != largest.sizes((axis,))}
    if not varying:
        return [largest]
    if not any(varying <= set(family.places) for family in families(largest)):
        names = ", ".join(sorted({name for name, _ in varying}))
        raise ProblemError(names, "no family of this problem has these as the sizes that vary; use a sweep")
    choices = (near_ends(*pair, largest.unit(place) if place in varying else 1) for place, pair in ranges.items())
    return list(covering([at(sizes) for sizes in product(*choices)], varying))


def covering(problems: Iterable[Exact], varying: set[Place] | None = None) -> dict[Any, list[Exact]]:
    """A span from the least to the most that these problems have of each family, or the problem if that is all,
    each with those that it stands for.

    With `varying`, only those sizes are spanned, and problems that differ in another are kept apart.
    """
    memberships = {problem: list(_memberships(problem, varying)) for problem in problems}
    members: defaultdict[Any, dict[Exact, Shape]] = defaultdict(dict)
    for problem, groups in memberships.items():
        for group, sizes in groups:
            members[group][problem] = sizes
    found: dict[Exact | Span, list[Exact]] = {}
    left = dict.fromkeys(memberships)
    for (family, _), sizes_of in sorted(members.items(), key=lambda item: -len(item[1])):
        if len(taken := [problem for problem in sizes_of if problem in left]) > 1:
            found[family.over(Box.around(sizes_of[problem] for problem in taken))] = taken
            for problem in taken:
                del left[problem]
    return found | {problem: [problem] for problem in left}


def _memberships(problem: Exact, varying: set[Place] | None) -> Iterable[tuple[tuple[Family, Shape], Shape]]:
    for family in families(problem):
        if sizes := family.sizes_of(problem):
            pairs = zip(family.places, sizes, strict=True)
            yield (family, tuple(size for place, size in pairs if varying and place not in varying)), sizes


def _items(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else (value,)
