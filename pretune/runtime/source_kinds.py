"""The three places that a runtime's plans can come from. Each may raise; PlanSource turns that into a miss."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

from pretune.cache import keys as names
from pretune.cache.home import Checked, open_home, settled_state
from pretune.cache.link import Command, Link, Unreachable, describe
from pretune.cache.reading import PlanReader
from pretune.cache.snapshot import Snapshot
from pretune.cache.targets import parse_ids
from pretune.schema.errors import DamagedData
from pretune.schema.target import Target

_VERIFIED_BYTES = 32 << 20  # a larger snapshot is checked piece by piece as it is read, so that start-up stays quick
_COMMIT_WAIT_S = 2.0
_MISSES_BEFORE_LISTING, _MOST_LISTED = 8, 4096

# A fork waits for a read of the home to end, since SQLite's locks do not survive one.
_reading_home = threading.Lock()
os.register_at_fork(
    before=_reading_home.acquire, after_in_parent=_reading_home.release, after_in_child=_reading_home.release
)


class Origin(ABC):
    name: str  # for warnings
    targets: Sequence[Target] = ()  # those with plans or workers, once something has been read
    damage: str | None = None  # what the last read got around
    round_trips = 0
    is_remote = False

    @abstractmethod
    def read(self, target_id: str, keys: Sequence[str], timeout_s: float) -> dict[str, bytes | None]: ...

    @abstractmethod
    def read_attachment(self, digest: str, timeout_s: float) -> bytes | None: ...

    @abstractmethod
    def keys(self, target_id: str, timeout_s: float, most: int) -> set[str] | None:
        """Those of all the target's records, or None if there are more than `most`."""


class _FileOrigin(Origin):
    @abstractmethod
    def _library(self) -> AbstractContextManager[PlanReader]: ...

    def read(self, target_id: str, keys: Sequence[str], timeout_s: float) -> dict[str, bytes | None]:
        with self._library() as library:
            if not any(target.id == target_id for target in self.targets):
                self.targets = [known.info.target for known in library.targets() if known.records]
            stored = library.read(target_id, keys)
        self.damage = library.damage
        return dict(zip(keys, stored, strict=True))

    def read_attachment(self, digest: str, timeout_s: float) -> bytes | None:
        with self._library() as library:
            data = library.read_attachment(digest)
        self.damage = library.damage
        return data

    def keys(self, target_id: str, timeout_s: float, most: int) -> set[str] | None:
        with self._library() as library:
            too_many = any(known.id == target_id and known.records > most for known in library.targets())
            return None if too_many else set(library.keys(target_id))


class SnapshotOrigin(_FileOrigin):
    def __init__(self, path: Path) -> None:
        self.name = f"the snapshot {path}"
        self.snapshot = Snapshot(path)
        if self.snapshot.size <= _VERIFIED_BYTES:
            self.snapshot.is_intact()

    def _library(self) -> AbstractContextManager[PlanReader]:
        return nullcontext(self.snapshot)


class HomeOrigin(_FileOrigin):
    """Opens the home for each read, so that a refresh finds what has been tuned since. That takes most of a
    millisecond, so after some misses it lists the keys, and goes by the list while the files stay as they are."""

    def __init__(self, home: Path) -> None:
        self.name = str(home)
        self._home, self._misses = home, 0
        self._checked: Checked = {}
        self._listing: tuple[Any, set[str] | None] = (None, None)

    def read(self, target_id: str, keys: Sequence[str], timeout_s: float) -> dict[str, bytes | None]:
        if self._misses >= _MISSES_BEFORE_LISTING and (state := settled_state(self._home)):
            listed_in, listed = self._listing
            if listed_in != (target_id, state):
                self._listing = ((target_id, state), listed := self.keys(target_id, timeout_s, _MOST_LISTED))
            if listed is not None and listed.isdisjoint(keys):
                return dict.fromkeys(keys)
        stored = super().read(target_id, keys, timeout_s)
        self._misses += not any(stored.values())
        return stored

    @contextmanager
    def _library(self) -> Iterator[PlanReader]:
        with _reading_home, open_home(self._home, wait_s=_COMMIT_WAIT_S, checked=self._checked) as plans:
            yield plans


class RedisOrigin(Origin):
    is_remote = True

    def __init__(self, link: Link) -> None:
        self.name = f"Redis at {link.address}"
        self._link = link

    def read(self, target_id: str, keys: Sequence[str], timeout_s: float) -> dict[str, bytes | None]:
        commands = [("HMGET", name, *keys) for name in _hashes(target_id)]
        unmigrated, records, *known = self._ask(commands, timeout_s, [] if self.targets else [("HKEYS", names.TARGETS)])
        if known and isinstance(known[0], list):
            self.targets = list(parse_ids(sorted(known[0])).values())
        if not all(isinstance(each, list) and len(each) == len(keys) for each in (unmigrated, records)):
            raise Unreachable("what answers there is not Redis")
        return {key: old or new for key, old, new in zip(keys, unmigrated, records, strict=True)}

    def read_attachment(self, digest: str, timeout_s: float) -> bytes | None:
        [data] = self._ask([("GET", names.ATTACHMENT + digest)], timeout_s)
        return data if isinstance(data, bytes) else None

    def keys(self, target_id: str, timeout_s: float, most: int) -> set[str] | None:
        hashes = _hashes(target_id)
        if sum(self._ask([("HLEN", name) for name in hashes], timeout_s)) > most:
            return None
        return {key.decode("latin-1") for key in chain(*self._ask([("HKEYS", name) for name in hashes], timeout_s))}

    def _ask(self, commands: Sequence[Command], timeout_s: float, optional: Sequence[Command] = ()) -> list[Any]:
        replies = self._link.ask([*commands, *optional], timeout_s)
        self.round_trips += 1
        for refusal in replies[: len(commands)]:
            if isinstance(refusal, Exception):
                if str(refusal).startswith("WRONGTYPE"):
                    raise DamagedData(f"a key in {self.name} is damaged: it has the wrong type")
                raise Unreachable(describe(refusal))
        return replies


def _hashes(target_id: str) -> tuple[str, str]:
    """In this order, so that a record that is being migrated is found in one of them."""
    return names.unmigrated_plans(target_id), names.plans(target_id)
