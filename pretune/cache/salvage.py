"""What is whole in a snapshot that has lost its manifest or its end, found by reading all of it."""

import mmap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from pretune.cache.reading import Bans, KnownTarget, PlanReader
from pretune.cache.snapshot_index import envelopes
from pretune.cache.stored import key_of
from pretune.schema import wire
from pretune.schema.errors import BadInput, DamagedData
from pretune.schema.target import Target, TargetInfo


class _Owner(msgspec.Struct):
    target: str = ""  # an attachment has none


class Salvage(PlanReader):
    """The file is read when something is first asked of it. If no record is whole, that raises `cause`."""

    def __init__(self, path: Path, cause: DamagedData) -> None:
        status = path.stat()
        self.digest = f"{status.st_size} bytes at {status.st_mtime_ns}"
        self.damage = f"the snapshot {path} is damaged: its whole records are kept, and its bans are lost"
        self._path, self._cause = path, cause

    @cached_property
    def _found(self) -> tuple[dict[str, dict[str, bytes]], dict[str, bytes]]:
        records: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        attachments = {}
        for data in self._pieces() if self._path.stat().st_size else ():
            with suppress(BadInput):
                target_id = wire.unpack(data, _Owner, "record", wire.MAX_ATTACHMENT_BYTES).target
                if not target_id:
                    attachments[wire.attachment_digest(data)] = data
                elif Target.parse(target_id).id == target_id and (key := key_of(data, target_id)):
                    records[target_id][key] = data
        if not records:
            raise self._cause
        return dict(records), attachments

    def _pieces(self) -> Iterator[bytes]:
        with self._path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as whole:
            for offset, length in list(envelopes(whole)):
                if length <= wire.MAX_ATTACHMENT_BYTES:
                    yield whole[offset : offset + length]

    def targets(self) -> list[KnownTarget]:
        return [KnownTarget(TargetInfo(Target.parse(name)), len(each)) for name, each in sorted(self._found[0].items())]

    def keys(self, target_id: str) -> list[str]:
        return sorted(self._found[0][target_id])

    def contents(self, target_id: str) -> Iterator[tuple[str, bytes]]:
        return iter(self._found[0][target_id].items())

    def bans(self, target_id: str) -> dict[str, Bans]:
        return {}

    def read(self, target_id: str, keys: Sequence[str]) -> list[bytes | None]:
        return [self._found[0][target_id].get(key) for key in keys]

    def read_attachment(self, digest: str) -> bytes | None:
        return self._found[1].get(digest)
