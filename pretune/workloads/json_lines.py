"""Our own problems, one JSON object a line."""

import re

from pretune.schema.errors import BadInput
from pretune.workloads.json_stream import DECODER, explain
from pretune.workloads.source import Source
from pretune.workloads.tally import Tally
from pretune.workloads.written import add_object

TITLE = "JSON Lines"

_AFTER = re.compile(r"[\s,]*((#|//).*)?")  # a line may end in a comma or a comment


def recognises(source: Source) -> bool:
    return any(line.startswith("{") for line in source.first_lines)


def read(source: Source, tally: Tally) -> None:
    tally.each(source.content(tally), lambda line: add_object(_decode(line), tally))


def _decode(line: str) -> object:
    try:
        value, end = DECODER.raw_decode(line)
    except (ValueError, RecursionError) as error:
        raise BadInput(explain(error)) from error
    if not _AFTER.fullmatch(line, end):
        raise BadInput(f"more text follows at column {end + 1}; write one problem a line")
    return value
