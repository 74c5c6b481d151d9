"""The envelope of everything stored: the msgpack array [version, crc32, body], where body is msgpack bytes."""

import hashlib
import zlib
from functools import cache
from typing import Any, TypeVar, cast

import msgspec
from msgspec import inspect

from pretune.schema.errors import DamagedData, NewerVersion, UnknownChoice

T = TypeVar("T")

VERSION = 1
MAX_BYTES = 1 << 20
MAX_ATTACHMENT_BYTES = 16 << 20

_UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)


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
        if isinstance(error.__cause__, UnknownChoice) or _has_unknown_name(body, kind):
            raise NewerVersion(f"the {what} is from a newer release ({str(error)[:200]}): upgrade pretune") from error
        raise DamagedData(f"the {what} is damaged: {error}") from error
    return value


def _has_unknown_name(body: bytes | msgspec.Raw, kind: Any) -> bool:
    try:
        return _is_unknown(msgspec.msgpack.decode(body), _type_info(kind))
    except _UNREADABLE:
        return False


def _is_unknown(value: Any, kind: inspect.Type) -> bool:
    """Whether plain data names an op, a kind of plan, a field or a choice that its type does not have."""
    match kind, value:
        case inspect.LiteralType(values=choices), str():
            return value not in choices
        case inspect.CollectionType(item_type=item), list():
            return any(_is_unknown(each, item) for each in value)
        case inspect.UnionType(types=options), _:
            tagged = [each for each in options if isinstance(each, inspect.StructType) and _has_tag(value, each)]
            return any(_is_unknown(value, each) for each in tagged or options)
        case inspect.StructType() as struct, dict():
            if not _has_tag(value, struct):
                return isinstance(value.get(struct.tag_field), str)
            known = {field.encode_name: field.type for field in struct.fields}
            if struct.forbid_unknown_fields and value.keys() - {*known, struct.tag_field}:
                return True
            return any(_is_unknown(value[name], known[name]) for name in known if name in value)
    return False


def _has_tag(value: Any, struct: inspect.StructType) -> bool:
    return isinstance(value, dict) and value.get(struct.tag_field) == struct.tag


def attachment_digest(attachment: bytes) -> str:
    return hashlib.sha256(attachment).hexdigest()[:32]


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)


_type_info = cache(inspect.type_info)
