"""A file or standard input as a stream, gunzipped, whose beginning can be seen before it is read."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from pretune.workloads.tally import Tally, Unreadable

HEAD_BYTES = 1 << 20
MAX_LINE = 1 << 20
MAX_COMMAND = 4000  # characters in a logged call
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")


class Source:
    def __init__(self, stream: Any, path: Path | None = None) -> None:
        self.path = path
        self.head, self.binary = _peek(stream)
        if self.head.startswith(b"\x1f\x8b"):
            self.head, self.binary = _peek(gzip.GzipFile(fileobj=self.binary))
        self._encoding = json.detect_encoding(self.head)
        self.preview = self.head.decode(self._encoding, "replace")

    @cached_property
    def text(self) -> io.TextIOWrapper:
        # Logs hold stray bytes. Formats that keep a user's words reject the replacement character themselves.
        return io.TextIOWrapper(self.binary, self._encoding, "replace")

    @cached_property
    def first_lines(self) -> list[str]:
        """The first few lines that are neither blank nor comments, stripped."""
        lines = (_plain(line).strip() for line in self.preview.splitlines()[:1000])
        return [line for line in lines if not is_blank_or_comment(line)][:20]

    def lines(self, tally: Tally) -> Iterator[tuple[int, str]]:
        """Every line with its number, unstripped."""
        number = 0
        while line := self.text.readline(MAX_LINE):
            number += 1
            if len(line) < MAX_LINE or line.endswith("\n"):
                yield number, _plain(line)
                continue
            tally.bad(f"line {number}", f"longer than the limit of {MAX_LINE:,} characters")
            while line and not line.endswith("\n"):
                line = self.text.readline(MAX_LINE)

    def content(self, tally: Tally) -> Iterator[tuple[int, str]]:
        """The lines that are neither blank nor comments, stripped."""
        return ((number, text) for number, line in self.lines(tally) if not is_blank_or_comment(text := line.strip()))

    def commands(self, tally: Tally) -> Iterator[tuple[int, str]]:
        """As `content`, but a line that ends in a backslash goes on, as in a shell script."""
        lines = self.content(tally)
        for number, line in lines:
            while line.endswith("\\") and len(line) <= MAX_COMMAND:
                line = f"{line[:-1]} {next(lines, (0, ''))[1]}"
            yield number, line


def _plain(line: str) -> str:
    """Without the colours of a captured terminal, or the byte-order mark of a concatenated file."""
    return (_COLOUR.sub("", line) if "\x1b" in line else line).lstrip("\ufeff")


def is_blank_or_comment(line: str) -> bool:
    return line in ("", "\x1a") or line.startswith(("#", "//", "```", "sep="))


@contextmanager
def open_source(name: str, label: str) -> Iterator[Source]:
    if name == "-" and sys.stdin is None:
        raise Unreadable("standard input is closed")
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as stream:
            yield Source(stream, None if name == "-" else Path(name))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Unreadable(f"{label}: the gzip data is damaged or cut short: {error}") from error
    except OSError as error:
        raise Unreadable(f"{label}: {error.strerror or error}") from error


class _Rejoined(io.RawIOBase):
    """A pipe cannot seek, so the bytes that were looked at are served again."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or int(self._rest.readinto(buffer))


def _peek(stream: Any) -> tuple[bytes, io.BufferedReader]:
    head = stream.read(HEAD_BYTES)
    rest = stream if len(head) == HEAD_BYTES else io.BytesIO()  # a terminal would wait for a second end of file
    return head, io.BufferedReader(_Rejoined(head, rest), HEAD_BYTES)
