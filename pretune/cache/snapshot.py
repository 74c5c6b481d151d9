"""A snapshot file: records, attachments, bans and targets, with indexes so that opening it reads almost nothing.

    header | records and attachments | indexes | manifest | manifest's offset | SHA-256 of all before

Equal contents give equal bytes, so the digest names the plans. docs/formats.md has the details.
"""

import hashlib
import os
import stat
import struct
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple

import msgspec

from pretune.cache.atomic import replacing
from pretune.cache.reading import Bans, KnownTarget, PlanReader, attachments_of
from pretune.schema import wire
from pretune.schema.errors import BadInput, DamagedData, NewerVersion
from pretune.schema.problem import problem_key
from pretune.schema.record import Record
from pretune.schema.target import TargetInfo

MAGIC = b"PRETUNE\0"
VERSION = 1
_HEADER = struct.Struct(">8sI")
_ENTRY = struct.Struct(">16sQI")  # a problem's key or an attachment's digest, then offset and length
_FOOTER = struct.Struct(">Q32s")
_MAX_MANIFEST_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 20

_Natural = Annotated[int, msgspec.Meta(ge=0)]
_Key = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
_PlanId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{12}\Z")]


class _Index(msgspec.Struct, frozen=True):
    offset: _Natural = 0
    count: _Natural = 0


class _Section(msgspec.Struct, frozen=True):
    info: TargetInfo
    records: _Index
    bans: dict[_Key, tuple[_PlanId, ...]]


class _Manifest(msgspec.Struct, frozen=True):
    targets: list[_Section]
    attachments: _Index


class Snapshot(PlanReader):
    """An open snapshot. It keeps to the file that it opened, even if another takes that name.

    Opening checks the manifest, and each record and attachment is checked when it is read; `verify` checks all.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # O_NONBLOCK, since opening a named pipe would wait for a writer.
            self._file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise BadInput(f"cannot read the snapshot {path}: {error.strerror}") from error
        self._closer = weakref.finalize(self, os.close, self._file)
        self._closer.atexit = False
        status = os.fstat(self._file)
        if not stat.S_ISREG(status.st_mode):
            raise BadInput(f"cannot read the snapshot {path}: it is not a regular file")
        self.size = status.st_size
        manifest, self._checksum = self._read_manifest()
        self._sections = {section.info.target.id: section for section in manifest.targets}
        self._attachments = manifest.attachments

    @property
    def digest(self) -> str:
        return self._checksum.hex()[:16]

    def close(self) -> None:
        self._closer()
        self._file = -1  # the number may be reused at once

    def verify(self) -> None:
        """Raise DamagedData if any byte differs from what was written."""
        checksum, end = hashlib.sha256(), self.size - len(self._checksum)
        for offset in range(0, end, _CHUNK_BYTES):
            checksum.update(self._bytes(offset, min(_CHUNK_BYTES, end - offset)))
        if checksum.digest() != self._checksum:
            raise self._damaged("its checksum does not match")

    def targets(self) -> list[KnownTarget]:
        return [KnownTarget(section.info, section.records.count) for section in self._sections.values()]

    def keys(self, target_id: str) -> list[str]:
        index = self._records(target_id)
        return [name.hex() for name, _, _ in _ENTRY.iter_unpack(self._bytes(index.offset, index.count * _ENTRY.size))]

    def bans(self, target_id: str) -> dict[str, Bans]:
        return dict(self._sections[target_id].bans) if target_id in self._sections else {}

    def read(self, target_id: str, keys: Sequence[str]) -> list[bytes | None]:
        return [self._find(self._records(target_id), key) for key in keys]

    def read_attachment(self, digest: str) -> bytes | None:
        return self._find(self._attachments, digest)

    def _read_manifest(self) -> tuple[_Manifest, bytes]:
        if self.size < _HEADER.size or self._bytes(0, len(MAGIC)) != MAGIC:
            raise DamagedData(f"{self.path} is not a pretune snapshot, or is damaged; `pretune export` writes one")
        _, version = _HEADER.unpack(self._bytes(0, _HEADER.size))
        if version > VERSION:
            formats = f"has format {version} and this release reads {VERSION}"
            raise NewerVersion(f"the snapshot {self.path} {formats}: upgrade pretune")
        end = self.size - _FOOTER.size
        start, checksum = _FOOTER.unpack(self._bytes(max(end, _HEADER.size), _FOOTER.size))
        if not 0 < end - start <= _MAX_MANIFEST_BYTES:
            raise self._damaged("it is cut short, or its end has changed")
        manifest = wire.unpack(self._bytes(start, end - start), _Manifest, f"snapshot {self.path}", _MAX_MANIFEST_BYTES)
        for index in (manifest.attachments, *(section.records for section in manifest.targets)):
            if index.offset + index.count * _ENTRY.size > start:
                raise self._damaged("an index lies outside it")
        return manifest, checksum

    def _records(self, target_id: str) -> _Index:
        return self._sections[target_id].records if target_id in self._sections else _Index()

    def _find(self, index: _Index, name: str) -> bytes | None:
        def entry(position: int) -> tuple[bytes, int, int]:
            return _ENTRY.unpack(self._bytes(index.offset + position * _ENTRY.size, _ENTRY.size))

        position = bisect_left(range(index.count), name, key=lambda position: entry(position)[0].hex())
        if position == index.count:
            return None
        found, offset, length = entry(position)
        if found.hex() != name:
            return None
        inside = length <= wire.MAX_ATTACHMENT_BYTES and offset + length <= self.size
        return self._bytes(offset, length) if inside else b""

    def _bytes(self, offset: int, length: int) -> bytes:
        # Not mmap, with which a file overwritten in place kills its readers. pread suits threads and forks as well.
        try:
            data = os.pread(self._file, length, offset)
        except OSError as error:
            raise BadInput(f"cannot read the snapshot {self.path}: {error.strerror}") from error
        if len(data) != length:
            raise self._damaged("it is cut short")
        return data

    def _damaged(self, reason: str) -> DamagedData:
        return DamagedData(f"the snapshot {self.path} is damaged: {reason}")


class Written(NamedTuple):
    digest: str
    records: int
    attachments: int


class Part(NamedTuple):
    """One target's share of a snapshot. The records come in the order of their keys."""

    info: TargetInfo
    records: Iterable[Record]
    bans: Mapping[str, Bans]


def write_snapshot(path: Path, parts: Iterable[Part], attachments: PlanReader) -> Written:
    """Write the parts atomically, with those of their records' attachments that the library has."""
    with replacing(path) as file:
        out = _Output(file)
        out.put(_HEADER.pack(MAGIC, VERSION))
        ordered = sorted(parts, key=lambda part: part.info.target.id)
        digests: set[str] = set()
        entries: list[bytearray] = []
        for part in ordered:
            entries.append(bytearray())
            for record in part.records:
                entries[-1] += out.entry(problem_key(record.problem), wire.pack(record))
                digests.update(attachments_of(record))
        found = ((digest, attachments.attachment(digest)) for digest in sorted(digests))
        entries.append(bytearray().join(out.entry(digest, data) for digest, data in found if data))
        *indexes, attached = (_Index(out.put(index), len(index) // _ENTRY.size) for index in entries)
        sections = [_Section(part.info, index, dict(part.bans)) for part, index in zip(ordered, indexes, strict=True)]
        out.put(out.put(wire.pack(_Manifest(sections, attached))).to_bytes(8))
        file.write(out.checksum.digest())
    return Written(out.checksum.hexdigest()[:16], sum(index.count for index in indexes), attached.count)


class _Output:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offset = 0
        self.checksum = hashlib.sha256()

    def put(self, data: bytes | bytearray) -> int:
        """Append `data`, and return its offset."""
        self._file.write(data)
        self.checksum.update(data)
        self._offset += len(data)
        return self._offset - len(data)

    def entry(self, name: str, data: bytes) -> bytes:
        """Append `data`, and return its entry for an index."""
        return _ENTRY.pack(bytes.fromhex(name), self.put(data), len(data))
