"""A snapshot file: records, attachments, bans and targets, with indexes so that opening it reads almost nothing.

    header | records and attachments | indexes | manifest | manifest's offset | SHA-256 of all before

Equal contents give equal bytes, so the digest names the plans. docs/formats.md has the details.
"""

import hashlib
import os
import stat
import struct
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple

import msgspec

from pretune.cache.atomic import replacing
from pretune.cache.reading import Bans, KnownTarget, PlanReader, Stored
from pretune.cache.snapshot_index import ENTRY, Extent, SnapshotIndex
from pretune.cache.stored import holdings, key_of
from pretune.schema import wire
from pretune.schema.errors import BadInput, DamagedData, NewerVersion
from pretune.schema.problem import problem_key
from pretune.schema.target import TargetInfo

MAGIC = b"PRETUNE\0"
VERSION = 1
_HEADER = struct.Struct(">8sI")
_FOOTER = struct.Struct(">Q32s")
_MAX_MANIFEST_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 20

_Natural = Annotated[int, msgspec.Meta(ge=0)]
_Key = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
_PlanId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{12}\Z")]


class _Section(msgspec.Struct, frozen=True, omit_defaults=True):
    info: TargetInfo
    records: Extent
    bans: dict[_Key, tuple[_PlanId, ...]]
    later_records: Extent | None = None  # a second index, which only older files have
    with_baseline: _Natural = 0

    @property
    def extents(self) -> list[Extent]:
        return [self.records, self.later_records] if self.later_records else [self.records]


class _Manifest(msgspec.Struct, frozen=True):
    targets: list[_Section]
    attachments: Extent


class Snapshot(PlanReader):
    """An open snapshot. It keeps to the file that it opened, even if another takes that name.

    Opening checks the manifest, and each record and attachment is checked when it is read; `verify` checks all.
    Whole records are found past a damaged index, and `damage` then says so.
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
        self._intact: bool | None = None
        # Through a weak reference, or the file would stay open until a collection of cycles.
        this = weakref.proxy(self)
        index = partial(SnapshotIndex, lambda *location: this._bytes(*location), lambda: this._note_damage(), self.size)
        self._attachments = index(manifest.attachments, wire.attachment_digest, wire.MAX_ATTACHMENT_BYTES)
        self._indexes = {
            name: [index(extent, partial(key_of, target_id=name), wire.MAX_BYTES) for extent in section.extents]
            for name, section in self._sections.items()
        }

    @property
    def digest(self) -> str:
        return self._checksum.hex()[:16]

    def close(self) -> None:
        self._closer()
        self._file = -1  # the number may be reused at once

    def verify(self) -> None:
        """Raise DamagedData if any byte differs from what was written."""
        if not self.is_intact():
            raise self._damaged("its checksum does not match")

    def is_intact(self) -> bool:
        """The first call reads the whole file."""
        if self._intact is None:
            checksum, end = hashlib.sha256(), self.size - len(self._checksum)
            for offset in range(0, end, _CHUNK_BYTES):
                checksum.update(self._bytes(offset, min(_CHUNK_BYTES, end - offset)))
            self._intact = checksum.digest() == self._checksum
            if not self._intact:
                self._note_damage()
        return self._intact

    def _note_damage(self) -> None:
        self.damage = str(self._damaged("only the records in it that are whole are used"))

    def targets(self) -> list[KnownTarget]:
        counts = ((section, sum(each.count for each in section.extents)) for section in self._sections.values())
        return [KnownTarget(section.info, count, None, count - section.with_baseline) for section, count in counts]

    def keys(self, target_id: str) -> list[str]:
        return sorted({key for index in self._indexes.get(target_id, ()) for key in index.locations(self.is_intact())})

    def contents(self, target_id: str) -> Iterator[tuple[str, bytes]]:
        """Each key with its bytes, which is much quicker than looking each up."""
        for index in self._indexes.get(target_id, ()):
            for key, location in index.locations(self.is_intact()).items():
                yield key, index.data(location)

    def bans(self, target_id: str) -> dict[str, Bans]:
        return dict(self._sections[target_id].bans) if target_id in self._sections else {}

    def read(self, target_id: str, keys: Sequence[str]) -> list[bytes | None]:
        indexes = self._indexes.get(target_id, ())
        found = ((index.find(key, bool(self._intact)) for index in indexes) for key in keys)
        return [next((data for data in each if data is not None), None) for each in found]

    def read_attachment(self, digest: str) -> bytes | None:
        return self._attachments.find(digest, bool(self._intact))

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
        for index in (manifest.attachments, *(each for section in manifest.targets for each in section.extents)):
            if index.offset + index.count * ENTRY.size > start:
                raise self._damaged("an index lies outside it")
        return manifest, checksum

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
    records: Iterable[Stored]
    bans: Mapping[str, Bans]


def write_snapshot(path: Path, parts: Iterable[Part], attachments: PlanReader) -> Written:
    """Write the parts atomically, with those of their records' attachments that the library has."""
    with replacing(path) as file:
        out = _Output(file)
        out.put(_HEADER.pack(MAGIC, VERSION))
        ordered = sorted(parts, key=lambda part: part.info.target.id)
        digests: set[str] = set()
        written = [_write_records(out, part.records, digests) for part in ordered]
        found = ((digest, attachments.attachment(digest)) for digest in sorted(digests))
        code = bytearray().join(out.entry(digest, data) for digest, data in found if data)
        sections = [
            _Section(part.info, out.index(entries), dict(part.bans), with_baseline=with_baseline)
            for part, (entries, with_baseline) in zip(ordered, written, strict=True)
        ]
        attached = out.index(code)
        out.put(out.put(wire.pack(_Manifest(sections, attached))).to_bytes(8))
        file.write(out.checksum.digest())
    records = sum(section.records.count for section in sections)
    return Written(out.checksum.hexdigest()[:16], records, attached.count)


def _write_records(out: "_Output", records: Iterable[Stored], digests: set[str]) -> tuple[bytearray, int]:
    """Returns the entries of their index, and how many have a baseline. Adds to `digests` what they name."""
    entries, with_baseline = bytearray(), 0
    for record, data in records:
        digests.update(holdings(data).attachments)
        with_baseline += record.baseline is not None
        entries += out.entry(problem_key(record.problem), data)
    return entries, with_baseline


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
        return ENTRY.pack(bytes.fromhex(name), self.put(data), len(data))

    def index(self, entries: bytearray) -> Extent:
        return Extent(self.put(entries), len(entries) // ENTRY.size)
