"""The envelope of everything stored: the msgpack array [version, crc32, body], where body is msgpack bytes."""

import hashlib
import re
import zlib
from functools import cache
from typing import Any, TypeVar, cast

import msgspec

from pretune.schema.errors import DamagedData, NewerVersion
from pretune.schema.problem import Problem
from pretune.schema.record import Record

T = TypeVar("T")

VERSION = 1
MAX_BYTES = 1 << 20
MAX_ATTACHMENT_BYTES = 16 << 20

_UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)
# An op or plan kind, a field, and a choice such as an effort or a dtype.
_UNKNOWN_NAME = re.compile(
    r"Invalid value '|Object contains unknown field|Invalid enum value '|field '\w+': expected one of"
)


def pack(value: Any) -> bytes:
    body = msgspec.msgpack.encode(value, order="sorted")
    return msgspec.msgpack.encode((VERSION, zlib.crc32(body), body))


def unpack(data: bytes, kind: type[T], what: str, max_bytes: int = MAX_BYTES) -> T:
    """Open an envelope, or raise DamagedData or NewerVersion, in whose message the data is called `what`."""
    if len(data) > max_bytes:
        raise DamagedData(f"the {what} has {len(data)} bytes; the limit is {max_bytes}")
    try:
        version, *rest = _decoder(list[msgspec.Raw]).decode(data)
        number = _decoder(int).decode(version)
        if number <= VERSION:
            checksum, body = (_decoder(part).decode(raw) for part, raw in zip((int, bytes), rest, strict=True))
    except _UNREADABLE as error:
        raise DamagedData(f"the {what} is damaged: {error}") from error
    if number > VERSION:
        raise NewerVersion(f"the {what} has format {number} and this release reads {VERSION}: upgrade pretune")
    if number < 1 or zlib.crc32(body) != checksum:
        raise DamagedData(f"the {what} is damaged: its checksum does not match")
    return decode(body, kind, what)


def decode(body: bytes | msgspec.Raw, kind: type[T], what: str) -> T:
    """Decode what has passed a checksum. A name that this release does not know is then no accident."""
    try:
        value: T = _decoder(cast(Any, kind)).decode(body)
    except _UNREADABLE as error:
        if _UNKNOWN_NAME.match(str(error)):
            raise NewerVersion(f"the {what} is from a newer release ({str(error)[:200]}): upgrade pretune") from error
        raise DamagedData(f"the {what} is damaged: {error}") from error
    return value


def unpack_problem(data: bytes) -> Problem:
    return unpack(data, Problem, "problem")  # type: ignore[arg-type]


def unpack_record(data: bytes) -> Record:
    return unpack(data, Record, "record")


def attachment_digest(attachment: bytes) -> str:
    return hashlib.sha256(attachment).hexdigest()[:32]


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)
