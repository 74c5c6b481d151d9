"""Our own problems as CSV: a header of field names, then one problem a row."""

import csv
import re
from collections.abc import Iterator
from itertools import zip_longest

from pretune.schema.errors import BadInput
from pretune.workloads.entries import add_entry
from pretune.workloads.source import Source, is_blank_or_comment
from pretune.workloads.spellings import KNOWN, field_name
from pretune.workloads.tally import Tally, Unreadable

TITLE = "CSV with a header of field names"
HIPBLASLT = (
    "hipblaslt-bench's commands and results are not read. Their sizes are column-major: "
    "write them as a CSV of pretune's fields, with m and n swapped, and transA and transB too"
)

_FAILED_FORMULA = re.compile(r"#(N/A|[A-Z/0]+[!?])")


def recognises(source: Source) -> bool:
    return any(map(_delimiter, source.first_lines))


def read(source: Source, tally: Tally) -> None:
    lines = source.lines(tally)
    for number, line in lines:  # noqa: B007 - the header's number is wanted afterwards
        if not is_blank_or_comment(line.strip()) and (delimiter := _delimiter(line)):
            break
        if any(_cells(line, ",;\t")) and not is_blank_or_comment(line.strip()):
            tally.skip("lines above the header")
    else:
        return
    header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    columns = [header[0] or "the unnamed first", *header[1:]]  # pandas writes its row numbers there
    if {"transb", "compute_type"} <= (names := {name.lower() for name in header}):
        raise Unreadable(f"{tally.label}: {HIPBLASLT}")
    if {"transa", "transb"} <= names:  # BLAS's spelling
        tally.note(
            "took m, n and k as row-major; in hipblaslt-bench's and other BLAS tables they are column-major: "
            "swap the headings of m and n, and of transA and transB"
        )

    def take(row: list[str]) -> None:
        if row == header or not any(row):
            return
        if row[0] and is_blank_or_comment(row[0]) and not _FAILED_FORMULA.fullmatch(row[0]):
            if any(row[1:]):  # it may be a name, not a comment
                tally.skip("rows that start like a comment")
            return
        if any(row[len(header) :]) or any(cell and not name for name, cell in zip(columns, row, strict=False)):
            raise BadInput(f"a cell has no column name above it; put a value that holds {delimiter!r} in quotes")
        add_entry(list(zip_longest(columns, row[: len(columns)], fillvalue="")), tally)

    tally.each(_rows(lines, number, delimiter, tally), take)


def _delimiter(line: str) -> str | None:
    """What separates this line's cells, if it is a header."""
    known = {mark: len(KNOWN & set(map(field_name, _cells(line[:5000], mark)))) for mark in ",;\t|"}
    best = max(known, key=known.__getitem__)
    return best if known[best] >= 2 else None


def _cells(line: str, marks: str) -> list[str]:
    return [cell.strip().strip('"') for cell in re.split(f"[{marks}]", line)]


def _rows(
    lines: Iterator[tuple[int, str]], above: int, delimiter: str, tally: Tally
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader((line for _, line in lines), delimiter=delimiter, skipinitialspace=True)
    while True:
        number = above + reader.line_num + 1
        try:
            yield number, [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            tally.bad(f"line {number}", f"not valid CSV ({error}); is a quote left open?")
