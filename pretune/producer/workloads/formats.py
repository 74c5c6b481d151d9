"""The known file formats. Each is a module with TITLE, `recognises(source)` and `read(source, tally)`."""

from pretune.producer.workloads import json_lines
from pretune.producer.workloads.source import Source
from pretune.producer.workloads.tally import Tally, Unreadable

FORMATS = (json_lines,)


def read_source(source: Source, tally: Tally) -> None:
    for known in FORMATS:
        if known.recognises(source):
            known.read(source, tally)
            return
    if source.first_lines:
        raise Unreadable(f"{tally.label}: not in a known format")
