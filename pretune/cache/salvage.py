"""What is whole among the pieces of a damaged file. A record says where it belongs, and code is named by its digest."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import msgspec

from pretune.cache.reading import Bans, KnownTarget, PlanReader
from pretune.cache.snapshot_index import envelopes
from pretune.cache.stored import key_of
from pretune.schema import wire
from pretune.schema.errors import BadInput
from pretune.schema.target import Target, TargetInfo


class _Owner(msgspec.Struct):
    target: str


class Salvage(PlanReader):
    """Of two records of one problem, the later piece stays."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._records: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        self._pieces = {}
        for data in pieces:
            self._pieces[wire.attachment_digest(data)] = data
            with suppress(BadInput):
                target_id = wire.unpack(data, _Owner, "record").target
                if Target.parse(target_id).id == target_id and (key := key_of(data, target_id)):
                    self._records[target_id][key] = data

    def targets(self) -> list[KnownTarget]:
        return [KnownTarget(TargetInfo(Target.parse(name)), len(each)) for name, each in sorted(self._records.items())]

    def keys(self, target_id: str) -> list[str]:
        return sorted(self._records[target_id])

    def contents(self, target_id: str) -> Iterator[tuple[str, bytes]]:
        return iter(self._records[target_id].items())

    def bans(self, target_id: str) -> dict[str, Bans]:
        return {}

    def read(self, target_id: str, keys: Sequence[str]) -> list[bytes | None]:
        return list(map(self._records[target_id].get, keys))

    def read_attachment(self, digest: str) -> bytes | None:
        return self._pieces.get(digest)


def envelopes_in(data: bytes) -> Iterator[bytes]:
    return (data[start : start + length] for start, length in envelopes(data) if length <= wire.MAX_ATTACHMENT_BYTES)
