"""Our own problems as JSON: one object a line, an array, or objects that each take several lines."""

import re
import reprlib

from pretune.schema.errors import BadInput
from pretune.workloads.entries import add_entry
from pretune.workloads.json_stream import DECODER, JsonStream, explain
from pretune.workloads.source import Source
from pretune.workloads.tally import Tally

TITLE = "JSON Lines or a JSON array"

_AFTER = re.compile(r"[\s,]*((#|//).*)?")  # a line may end in a comma or a comment


def recognises(source: Source) -> bool:
    return _is_document(source) or any(line.startswith("{") for line in source.first_lines)


def read(source: Source, tally: Tally) -> None:
    if _is_document(source):
        tally.each(JsonStream(source.text, tally).values(), lambda value: _add(value, tally))
    else:
        tally.each(source.content(tally), lambda line: _add(_decode(line), tally))


def _is_document(source: Source) -> bool:
    first, second, *_ = *source.first_lines, "", ""
    spread = first.startswith("{") and not first.rstrip(",").endswith("}") and second.startswith(('"', "}"))
    return spread or bool(re.match(r"\[\s*([{\]]|//|$)", first))


def _add(value: object, tally: Tally) -> None:
    if not isinstance(value, dict):
        raise BadInput(f'expected an object such as {{"op": "gemm", ...}}, got {reprlib.repr(value)}')
    # Recordings and `pretune problems` name the op, and what they leave out is known to be at its default.
    add_entry(list(value.items()), tally, complete="op" in value)


def _decode(line: str) -> object:
    try:
        value, end = DECODER.raw_decode(line)
    except (ValueError, RecursionError) as error:
        raise BadInput(explain(error)) from error
    if not _AFTER.fullmatch(line, end):
        raise BadInput(f"more text follows at column {end + 1}; write one problem a line")
    return value
