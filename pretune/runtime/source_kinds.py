"""The three places that a runtime's plans can come from. Each may raise; PlanSource turns that into a miss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretune.cache import keys as names
from pretune.cache.home import FILE_NAME, open_home
from pretune.cache.link import Link, Unreachable, describe
from pretune.cache.reading import PlanReader
from pretune.cache.resp import Command
from pretune.cache.snapshot import Snapshot
from pretune.cache.targets import parse_ids
from pretune.schema.errors import DamagedData
from pretune.schema.target import Target

_VERIFIED_BYTES = 32 << 20  # a larger snapshot is checked piece by piece as it is read, so that start-up stays quick


class Origin(ABC):
    name: str  # for warnings
    targets: Sequence[Target] = ()  # those with plans or workers, once something has been read
    round_trips = 0

    @abstractmethod
    def read(self, target_id: str, keys: Sequence[str], timeout_s: float) -> list[bytes | None]: ...

    @abstractmethod
    def read_attachment(self, digest: str, timeout_s: float) -> bytes | None: ...


class _FileOrigin(Origin):
    @abstractmethod
    def _library(self) -> PlanReader: ...

    def read(self, target_id: str, keys: Sequence[str], timeout_s: float) -> list[bytes | None]:
        library = self._library()
        self.targets = [known.info.target for known in library.targets() if known.records]
        return library.read(target_id, keys)

    def read_attachment(self, digest: str, timeout_s: float) -> bytes | None:
        return self._library().read_attachment(digest)


class SnapshotOrigin(_FileOrigin):
    def __init__(self, path: Path) -> None:
        self.name = f"the snapshot {path}"
        self.snapshot = Snapshot(path)
        if self.snapshot.size <= _VERIFIED_BYTES:
            self.snapshot.verify()

    def _library(self) -> PlanReader:
        return self.snapshot


class HomeOrigin(_FileOrigin):
    """Follows the home, so that a refresh finds what has been tuned since."""

    def __init__(self, home: Path) -> None:
        self.name = str(home)
        self._home = home
        self._opened: tuple[object, PlanReader] | None = None

    def _library(self) -> PlanReader:
        try:
            status = (self._home / FILE_NAME).stat()
            version: object = (status.st_ino, status.st_mtime_ns, status.st_size)
        except OSError:
            version = None
        opened = self._opened
        if opened is None or opened[0] != version:
            # The file before closes when the last thread that is reading it lets go.
            opened = self._opened = (version, open_home(self._home))
        return opened[1]


class RedisOrigin(Origin):
    def __init__(self, link: Link) -> None:
        self.name = f"Redis at {link.address}"
        self._link = link

    def read(self, target_id: str, keys: Sequence[str], timeout_s: float) -> list[bytes | None]:
        commands: list[Command] = [("HMGET", names.plans(target_id), *keys)]
        if not self.targets:
            commands.append(("HKEYS", names.TARGETS))
        records, *known = self._ask(commands, timeout_s)
        if known and isinstance(known[0], list):
            self.targets = list(parse_ids(sorted(known[0])).values())
        if not isinstance(records, list) or len(records) != len(keys):
            raise Unreachable("what answers there is not Redis")
        return records

    def read_attachment(self, digest: str, timeout_s: float) -> bytes | None:
        [data] = self._ask([("GET", names.ATTACHMENT + digest)], timeout_s)
        return data if isinstance(data, bytes) else None

    def _ask(self, commands: Sequence[Command], timeout_s: float) -> list[Any]:
        replies = self._link.ask(commands, timeout_s)
        self.round_trips += 1
        if isinstance(refusal := replies[0], Exception):
            if str(refusal).startswith("WRONGTYPE"):
                raise DamagedData(f"a key in {self.name} is damaged: it has the wrong type")
            raise Unreachable(describe(refusal))
        return replies
