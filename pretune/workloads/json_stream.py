"""Walk a JSON document of any size, holding one element at a time.

Unlike ijson, it takes the control characters in PyTorch's traces, names a bad element's line, and can go on past it.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from pretune.schema.errors import BadInput
from pretune.workloads.spellings import renamed
from pretune.workloads.tally import Tally, Unreadable

MAX_VALUE = 8 << 20  # characters in one element
_LOOKAHEAD = 1 << 16
_CHUNK = 1 << 20
_GAP = re.compile(r"(?:[\s\x1a]+|(?://|#|```)[^\n]*)*")
_SEPARATOR = re.compile(r"(?:[\s,\x1a]+|(?://|#|```)[^\n]*)*")
_NEXT_OBJECT = re.compile(r"\}[\s,]*+(?=\{)")


DECODER = json.JSONDecoder(object_pairs_hook=renamed, strict=False)
LENIENT = json.JSONDecoder(strict=False)  # for files that programs wrote: the last of a repeated name counts


def explain(error: Exception) -> str:
    """Why text could not be decoded."""
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        if error.doc[max(error.pos - 100, 0) : error.pos].rstrip().endswith(",") and near[:1] in ("}", "]"):
            return f"not valid JSON: remove the comma before {near[0]}"
        return f"not valid JSON: {error.msg.removesuffix(' at')} at {repr(near) if near else 'the end of the line'}"
    if isinstance(error, RecursionError):
        return "nested too deeply"
    return str(error) if isinstance(error, BadInput) else "a number has too many digits"


class JsonStream:
    def __init__(self, text: TextIO, tally: Tally, decoder: json.JSONDecoder = DECODER) -> None:
        self._text, self._tally, self._decoder = text, tally, decoder
        self._buffer, self._at = "", 0
        self._line, self._counted = 1, 0  # the line at one index of the buffer
        self._ended = False

    def peek(self, gap: re.Pattern[str] = _GAP) -> str:
        """The next character that is not space or comment, or "" at the end."""
        while True:
            if len(self._buffer) - self._at < _LOOKAHEAD:
                self._fill(_CHUNK)
            self._at = gap.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._ended or len(self._buffer) - self._at >= _LOOKAHEAD:
                return self._buffer[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def values(self) -> Iterator[tuple[int, Any]]:
        """Each top-level value with its line. An array stands for its elements."""
        while self.peek():
            yield from self.elements("]" if self.take("[") else "")

    def elements(self, closing: str) -> Iterator[tuple[int, Any]]:
        """Each value with its line, up to and including `closing`, which is "]" or "" for the end of the text."""
        while (ahead := self.peek(_SEPARATOR)) != closing:
            if not ahead:
                self._tally.bad(f"line {self.line()}", "the file ends before its closing ]: it was cut short")
                return
            line = self.line()
            try:
                value = self._value()
            except (ValueError, RecursionError) as error:
                self._tally.bad(*self._locate(error))
                if self._resume():
                    continue
                return
            yield line, value
        self._at += len(closing)

    def enter_member(self, wanted: str) -> bool:
        """Inside an object, move into the array that is the value of `wanted`."""
        try:
            while self.peek() == '"':
                name = self._value()
                if self.take(":") and name == wanted:
                    return self.take("[")
                self.peek()
                self._value()
                self.take(",")
        except (ValueError, RecursionError) as error:
            raise Unreadable("{}, {}: {}".format(self._tally.label, *self._locate(error))) from error
        return False

    def line(self) -> int:
        self._line += self._buffer.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _value(self) -> Any:
        try:
            value, self._at = self._decoder.raw_decode(self._buffer, self._at)
        except json.JSONDecodeError as error:
            if self._ended or len(self._buffer) - self._at >= MAX_VALUE or not self._hit_buffer_end(error):
                raise
            self._fill(MAX_VALUE)
            return self._value()
        return value

    def _hit_buffer_end(self, error: json.JSONDecodeError) -> bool:
        return error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")

    def _locate(self, error: Exception) -> tuple[str, str]:
        if not isinstance(error, json.JSONDecodeError):
            return f"line {self.line()}", explain(error)
        if not self._ended and self._hit_buffer_end(error):
            return f"line {self.line()}", f"a value is longer than the limit of {MAX_VALUE:,} characters"
        line = self.line() + self._buffer.count("\n", self._at, error.pos)
        cut = error.pos == len(self._buffer) or error.msg.startswith("Unterminated")
        return f"line {line}", "the file ends inside a value: it was cut short" if cut else explain(error)

    def _resume(self) -> bool:
        """Move past a broken element, to where the next object seems to start."""
        while not (found := _NEXT_OBJECT.search(self._buffer, self._at)):
            if self._ended:
                self._at = len(self._buffer)
                return False
            self._at = max(self._at, len(self._buffer) - 1000)
            self._fill(_CHUNK)
        self._at = found.end()
        return True

    def _fill(self, size: int) -> None:
        if not self._ended:
            self.line()
            more = self._text.read(size)
            self._ended = len(more) < size
            self._buffer, self._at, self._counted = self._buffer[self._at :] + more, 0, 0
