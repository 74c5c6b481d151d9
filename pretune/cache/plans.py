"""The plans in Redis: a hash of records for each target."""

from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

import redis

from pretune.cache import keys as names
from pretune.cache import targets
from pretune.cache.reading import Bans, KnownTarget
from pretune.cache.signing import NO_KEYS, Keyring
from pretune.cache.stored import holdings
from pretune.cache.writing import Change, Entry, Store
from pretune.schema import wire
from pretune.schema.target import TargetInfo

_SWAP = files(__package__).joinpath("swap.lua").read_bytes()


class PlanStore(Store):
    def __init__(self, client: redis.Redis, keyring: Keyring = NO_KEYS) -> None:
        self.keyring = keyring
        self._client: Any = client
        self._swap_script = client.register_script(_SWAP)

    def close(self) -> None:
        self._client.close()

    def count(self, target_id: str) -> int:
        return int(self._client.hlen(names.plans(target_id)))

    def targets(self) -> list[KnownTarget]:
        return targets.known_targets(self._client)

    def add_target(self, info: TargetInfo) -> None:
        targets.add(self._client, info)

    def note_use(self, target_id: str) -> None:
        with suppress(redis.ResponseError):  # a full Redis, or the role `producer`
            self._client.zadd(names.LAST_USED, {target_id: self._client.time()[0]})

    def keys(self, target_id: str) -> list[str]:
        return sorted({_text(key) for key, _ in self._client.hscan_iter(names.plans(target_id), count=1000)})

    def _some_keys(self, target_id: str, most: int) -> list[str]:
        return list(map(_text, self._client.hrandfield(names.plans(target_id), most)))

    def bans(self, target_id: str) -> dict[str, Bans]:
        return {_text(key): _bans(ids) for key, ids in self._client.hscan_iter(names.bans(target_id), count=1000)}

    def read(self, target_id: str, keys: Sequence[str]) -> list[bytes | None]:
        return list(self._client.hmget(names.plans(target_id), list(map(_bytes, keys))))

    def read_attachment(self, digest: str) -> bytes | None:
        data: bytes | None = self._client.get(names.ATTACHMENT + digest)
        return data

    def _entries(self, target_id: str, keys: Sequence[str]) -> list[Entry]:
        fields, pipeline = list(map(_bytes, keys)), self._client.pipeline(transaction=False)
        records, bans = pipeline.hmget(names.plans(target_id), fields).hmget(names.bans(target_id), fields).execute()
        return list(map(Entry, records, map(_bans, bans)))

    def _swap(self, target_id: str, changes: Sequence[tuple[str, Change]]) -> list[bool]:
        touched = [name(target_id) for name in (names.plans, names.attached, names.bans, names.misses)]
        pipeline = self._client.pipeline(transaction=False)
        for key, (before, after, attachments, tuned) in changes:
            arguments = [_bytes(key), *_slot_arguments(before), *_slot_arguments(after)]
            arguments += [wire.pack(tuned) if tuned else b"", names.ATTACHMENT.encode()]
            held = holdings(after.data or b"")
            for digest in held.attachments + [names.baseline_mark(target_id)] * held.has_baseline:
                arguments += [digest.encode(), attachments.get(digest) or b""]
            self._swap_script([*touched, names.ATTACHMENT_USES], arguments, pipeline)
        replies = pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply  # as it is: the pipeline's own error would quote the whole record
        return [reply == 1 for reply in replies]

    def _drop_target(self, target_id: str) -> None:
        pipeline = self._client.pipeline(transaction=False)
        pipeline.hdel(names.TARGETS, target_id).zrem(names.WORKERS_SEEN, target_id).zrem(names.RUNTIMES_SEEN, target_id)
        pipeline.zrem(names.LAST_USED, target_id).unlink(names.counts(target_id), names.misses(target_id)).execute()


def _slot_arguments(entry: Entry) -> tuple[bytes, bytes]:
    return b"" if entry.data is None else b"=" + entry.data, _bytes(" ".join(entry.bans))


def _bans(ids: bytes | None) -> Bans:
    # Splitting and joining give back the same bytes whatever they are, or a swap could never succeed.
    return tuple(_text(ids).split(" ")) if ids else ()


def _text(data: bytes) -> str:
    return data.decode("latin-1")


def _bytes(text: str) -> bytes:
    return text.encode("latin-1")
