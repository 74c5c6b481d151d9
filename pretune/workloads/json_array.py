"""Our own problems as a JSON array, or as objects that each take several lines."""

import re

from pretune.workloads.json_stream import JsonStream
from pretune.workloads.source import Source
from pretune.workloads.tally import Tally
from pretune.workloads.written import add_object

TITLE = "a JSON array"


def recognises(source: Source) -> bool:
    first, second, *_ = *source.first_lines, "", ""
    spread = first.startswith("{") and not first.rstrip(",").endswith("}") and second.startswith(('"', "}"))
    return spread or bool(re.match(r"\[\s*([{\]]|//|$)", first))


def read(source: Source, tally: Tally) -> None:
    stream = JsonStream(source.text, tally)
    while stream.peek():
        tally.each(stream.elements("]" if stream.take("[") else ""), lambda entry: add_object(entry, tally))
