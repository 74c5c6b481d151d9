"""One entry of our own formats, a JSON object or a row of CSV, as problems."""

import re
import reprlib
from collections.abc import Sequence
from math import ceil
from typing import Any

import msgspec

from pretune.schema import fields, resize
from pretune.schema.errors import ProblemError
from pretune.schema.problem import ANNOTATIONS, OPS, Problem, parse_problems
from pretune.workloads.other_columns import in_our_fields
from pretune.workloads.spellings import canonical_word, field_name, normalized, parse_value, renamed
from pretune.workloads.sweeps import MAX_SWEPT, Sweep
from pretune.workloads.tally import MAX_COUNT, Tally

MAX_NAME = 500
_SIZES_IN_A_RANGE = 8  # a range is read at this many sizes
_KNOWN = {op: frozenset(("op", *ANNOTATIONS, *kind.__struct_fields__)) for op, kind in OPS.items()}
_REQUIRED = {
    op: {field.name for field in msgspec.structs.fields(kind) if field.required} - {"dtype"} for op, kind in OPS.items()
}
_LONGER_NAMES = (  # of ops, which say what a field holds
    re.compile(r"(adaptive|(?P<size>global))?(?P<mode>max|avg|average)(?P<op>pool)(ing)?([123]d)?"),
    re.compile(r"(?P<kind>batch|instance|group|layer|rms)(?P<op>norm)(alization)?([123]d)?"),
    re.compile(r"(?P<op>upsample)(?P<mode>nearest(exact)?|(bi|tri)?linear)([123]d)?"),
)


def add_entry(written: Sequence[tuple[str, Any]], tally: Tally, *, complete: bool = False) -> None:
    """An empty value is the field's default. Unless the entry is complete, --assume sets those that it lacks."""
    entry = renamed(((key, value) for key, value in written if value not in (None, "")), field_name)
    op = entry["op"] = _op(entry)
    known = _KNOWN[op]
    if not entry.keys() <= known:
        entry = in_our_fields(op, entry, known, tally)
    entry = {name: value if name == "name" else parse_value(name, value, op) for name, value in entry.items()}
    recorded = "processes" in entry
    name, calls = _name(entry.pop("name", "")), _calls(entry, tally)
    if tally.assumable and not complete:
        given = {*entry, *ANNOTATIONS, *(field_name(key) for key, _ in written)}
        if unrecorded := (known & tally.assumable.keys()) - given:
            assumed = tally.assume("", **dict.fromkeys(unrecorded))
            entry |= {field: parse_value(field, value, op) for field, value in assumed.items()}
    for open_field in ("dtype", "layout"):
        if open_field in known and open_field not in entry and (value := tally.option(open_field)):
            entry[open_field] = value
    if "dtype" not in entry and _REQUIRED[op] <= entry.keys() <= known:
        raise ProblemError("dtype", "missing; --dtype sets it for every problem that gives none")
    sweep = Sweep(entry)
    if not sweep.choices:
        _add(tally, found := parse_problems(entry), name, calls)
        tally.recorded.update(found if recorded else ())
        return
    ranges = min(str(entry).count("'between'"), 4)
    if ranges and sweep.size * _SIZES_IN_A_RANGE**ranges > MAX_SWEPT:
        each = f"{_SIZES_IN_A_RANGE} times over for each range in it"
        raise sweep.too_large(f"the sweep's {sweep.size:,} problems count {each}")
    if tally.swept + sweep.size > MAX_SWEPT:
        earlier = f" on top of {tally.swept:,}" if tally.swept else ""
        raise sweep.too_large(f"the sweep makes {sweep.size:,} problems{earlier}")
    tally.swept += sweep.size
    for found in list(map(parse_problems, sweep)):  # all of the entry, or none of it
        _add(tally, found, name, calls)


def _add(tally: Tally, problems: Sequence[Problem], name: str, calls: tuple[int, float | None]) -> None:
    """Where a range takes more than one problem, they share its calls."""
    count, per_step = calls
    for problem in problems:
        tally.add(problem, name, ceil(count / len(problems)), per_step and per_step / len(problems))


def _op(entry: dict[str, Any]) -> str:
    """The op that is named, or else the one whose fields fit the entry best, the required ones first."""
    if "op" not in entry:
        if canonical_word("mode", str(entry.get("mode"))) in resize.MODES:  # a pool has the same fields
            return resize.Resize.op
        op = max(OPS, key=lambda op: (len(_REQUIRED[op] & entry.keys()), len(_KNOWN[op] & entry.keys())))
        if not _REQUIRED[op] & entry.keys():
            raise ProblemError("op", f"missing; it is one of {', '.join(OPS)}")
        return op
    if entry["op"] in tuple(OPS):
        return str(entry["op"])
    for match in filter(None, (name.fullmatch(normalized(str(entry["op"]))) for name in _LONGER_NAMES)):
        for field, word in match.groupdict().items():
            if word and field != "op":
                implied = 1 if field == "size" else canonical_word(field, word)
                if parse_value(field, entry.setdefault(field, implied)) != implied:
                    raise ProblemError(field, f"{reprlib.repr(entry[field])} does not agree with the op {entry['op']}")
        return canonical_word("op", match["op"])
    return fields.choice("op", parse_value("op", entry["op"]), tuple(OPS))


def _calls(entry: dict[str, Any], tally: Tally) -> tuple[int, float | None]:
    """Take out the fields that count. A recording's `steps` are summed over its `processes`, as its `count` is."""
    given = {
        name: fields.whole(name, entry.pop(name), most=MAX_COUNT)
        for name in ("count", "steps", "processes")
        if name in entry
    }
    if (per_step := entry.pop("per_step", None)) is None:
        count, steps = given.get("count", 1), given.get("steps") or tally.option("steps")
        return count, count / steps if steps else None
    if type(per_step) not in (int, float) or not 0 < per_step <= MAX_COUNT:
        raise ProblemError("per_step", f"expected a number above 0, up to {MAX_COUNT}, got {reprlib.repr(per_step)}")
    if "steps" in given:
        raise ProblemError("per_step", "cannot be given together with steps")
    return given.get("count", ceil(per_step)), float(per_step)


def _name(name: Any) -> str:
    if isinstance(name, list | dict) or len(str(name)) > MAX_NAME:
        raise ProblemError("name", f"expected text of at most {MAX_NAME} characters, got {reprlib.repr(name)}")
    if "\ufffd" in str(name):
        raise ProblemError("name", 'is not UTF-8 text; save the file as UTF-8 (in a spreadsheet, "CSV UTF-8")')
    return str(name).strip()
