"""A problem as people write it, whichever of our own formats carries it."""

import reprlib
from collections.abc import Iterable
from typing import Any

from pretune.schema import fields
from pretune.schema.errors import BadInput, ProblemError
from pretune.schema.problem import parse_problem
from pretune.workloads.spellings import field_name, spelled
from pretune.workloads.sweeps import MAX_SWEPT, Sweep
from pretune.workloads.tally import Tally

MAX_NAME = 500
MAX_COUNT = 10**12


def add_object(value: Any, tally: Tally) -> None:
    if not isinstance(value, dict):
        raise BadInput(f'expected an object such as {{"op": "gemm", ...}}, got {reprlib.repr(value)}')
    add_written(value.items(), tally)


def add_written(written: Iterable[tuple[str, Any]], tally: Tally) -> None:
    entry = _respelled(written)
    name, count = _name(entry.pop("name", "")), fields.whole("count", entry.pop("count", 1), most=MAX_COUNT)
    if "op" not in entry and ("m" in entry) != ("input" in entry):
        entry["op"] = "gemm" if "m" in entry else "conv"
    for open_field in ("dtype", "layout") if entry.get("op") == "conv" else ("dtype",):
        if open_field not in entry and (value := tally.option(open_field)):
            entry[open_field] = value
    sweep = Sweep(entry)
    if not sweep.swept_fields:
        tally.add(parse_problem(entry), name, count)
        return
    if tally.swept + sweep.size > MAX_SWEPT:
        earlier = f" on top of {tally.swept:,}" if tally.swept else ""
        reason = f"the sweep makes {sweep.size:,} problems{earlier}; the limit is {MAX_SWEPT:,} for a file's sweeps"
        raise ProblemError(", ".join(sweep.swept_fields)[:100], reason)
    tally.swept += sweep.size
    for problem in [parse_problem(each) for each in sweep]:  # all of the entry, or none of it
        tally.add(problem, name, count)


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


def _name(name: Any) -> str:
    if isinstance(name, list | dict) or len(str(name)) > MAX_NAME:
        raise ProblemError("name", f"expected text of at most {MAX_NAME} characters, got {reprlib.repr(name)}")
    if "\ufffd" in str(name):
        raise ProblemError("name", 'is not UTF-8 text; save the file as UTF-8 (in a spreadsheet, "CSV UTF-8")')
    return str(name).strip()
