"""A problem as people write it, whichever of our own formats carries it."""

import reprlib
from collections.abc import Iterable
from math import ceil
from typing import Any

from pretune.schema import fields
from pretune.schema.errors import BadInput, ProblemError
from pretune.schema.problem import parse_problem
from pretune.workloads.spellings import field_name, spelled
from pretune.workloads.sweeps import MAX_SWEPT, Sweep
from pretune.workloads.tally import MAX_COUNT, Tally

MAX_NAME = 500


def add_object(value: Any, tally: Tally) -> None:
    if not isinstance(value, dict):
        raise BadInput(f'expected an object such as {{"op": "gemm", ...}}, got {reprlib.repr(value)}')
    add_written(value.items(), tally)


def add_written(written: Iterable[tuple[str, Any]], tally: Tally) -> None:
    entry = _respelled(written)
    name, calls = _name(entry.pop("name", "")), _calls(entry, tally)
    if "op" not in entry and ("m" in entry) != ("input" in entry):
        entry["op"] = "gemm" if "m" in entry else "conv"
    for open_field in ("dtype", "layout") if entry.get("op") == "conv" else ("dtype",):
        if open_field not in entry and (value := tally.option(open_field)):
            entry[open_field] = value
    sweep = Sweep(entry)
    if not sweep.swept_fields:
        tally.add(parse_problem(entry), name, *calls)
        return
    if tally.swept + sweep.size > MAX_SWEPT:
        earlier = f" on top of {tally.swept:,}" if tally.swept else ""
        reason = f"the sweep makes {sweep.size:,} problems{earlier}; the limit is {MAX_SWEPT:,} for a file's sweeps"
        raise ProblemError(", ".join(sweep.swept_fields)[:100], reason)
    tally.swept += sweep.size
    for problem in [parse_problem(each) for each in sweep]:  # all of the entry, or none of it
        tally.add(problem, name, *calls)


def _respelled(written: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    entry = {}
    for key, value in written:
        if value is None or value == "":
            continue
        name = field_name(key)
        if name in entry:
            raise ProblemError(name[:50], "given twice")
        entry[name] = value if name == "name" else spelled(name, value)
    return entry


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
