"""The plans that persist on one machine with no Redis: a snapshot in PRETUNE_HOME, replaced whole by each change.

Readers take no lock. Writers take turns, and one that is interrupted leaves the file as it was.
"""

import fcntl
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pretune.cache.reading import Bans, KnownTarget, PlanReader
from pretune.cache.snapshot import Part, Snapshot, write_snapshot
from pretune.cache.transfer import copy_plans
from pretune.cache.writing import Change, Entry, Store
from pretune.schema.errors import BadInput, DamagedData, NewerVersion
from pretune.schema.record import Record
from pretune.schema.target import Target, TargetInfo

FILE_NAME = "plans.snapshot"


def open_home(home: Path) -> PlanReader:
    """The plans as they are now; none, if nothing was ever saved."""
    path = home / FILE_NAME
    try:
        return Snapshot(path)
    except NewerVersion:
        raise
    except DamagedData as error:
        raise DamagedData(f"{error}. To start afresh, delete that file") from error
    except BadInput as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return _Draft()
        raise


@contextmanager
def edit_home(home: Path) -> Iterator[Store]:
    """A store whose changes are saved together if the block ends well. Other writers wait meanwhile."""
    with ExitStack() as stack:
        try:
            home.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((home / "plans.lock").open("ab")), fcntl.LOCK_EX)
            for left_by_a_killed_writer in home.glob(f".{FILE_NAME}.*.part"):
                left_by_a_killed_writer.unlink()
        except OSError as error:
            raise BadInput(f"cannot keep plans in {home}: {error.strerror}; set PRETUNE_HOME") from error
        draft = _Draft(stack.enter_context(open_home(home)))
        yield draft
        if draft.changed:
            write_snapshot(home / FILE_NAME, draft.parts(), draft)


class HomeMirror:
    """Lends the home's plans to a private Redis, and takes back what is tuned there."""

    def __init__(self, home: Path, store: Store) -> None:
        """Copy the home's plans and bans into `store`, having made sure that the home can be written."""
        self._home = home
        self._store = store
        with edit_home(home) as plans:
            copy_plans(plans, store)
        self._saved = self._fingerprints()

    def save(self) -> int:
        """Save what has changed in the store, and only that, so that another writer's work stands. Call it freely."""
        now = self._fingerprints()
        fresh = [name for name, fingerprint in now.items() if self._saved.get(name) != fingerprint]
        if fresh:
            with edit_home(self._home) as plans:
                for known in self._store.targets():
                    plans.add_target(known.info)
                    found = self._store.by_key(known.id, [key for target_id, key in fresh if target_id == known.id])
                    records = (record for _, record in found if isinstance(record, Record))
                    plans.publish_many(map(self._store.with_attachments, records), replace=True)
        self._saved = now
        return len(fresh)

    def _fingerprints(self) -> dict[tuple[str, str], int]:
        fingerprints = {}
        for known in self._store.targets():
            if keys := self._store.keys(known.id):
                stored = zip(keys, self._store.read(known.id, keys), strict=True)
                fingerprints.update({(known.id, key): hash(data) for key, data in stored})
        return fingerprints


class _Draft(Store):
    """A library's records in memory, to be changed. Attachments stay in the library until the draft is written."""

    def __init__(self, base: PlanReader | None = None) -> None:
        self.changed = False
        self._base = base
        self._infos: dict[str, TargetInfo] = {}
        self._records: defaultdict[str, dict[str, bytes | None]] = defaultdict(dict)
        self._bans: defaultdict[str, dict[str, Bans]] = defaultdict(dict)
        self._attachments: dict[str, bytes] = {}
        if base:
            for known in base.targets():
                keys = base.keys(known.id)
                self._infos[known.id] = known.info
                self._records[known.id] = dict(zip(keys, base.read(known.id, keys), strict=True))
                self._bans[known.id] = base.bans(known.id)

    def parts(self) -> list[Part]:
        """What to write. A forgotten target that has bans stays, by name, to hold them."""
        banned = {name: TargetInfo(Target.parse(name)) for name, bans in self._bans.items() if bans}
        return [Part(info, self.records(name), self._bans[name]) for name, info in (banned | self._infos).items()]

    def targets(self) -> list[KnownTarget]:
        return [KnownTarget(self._infos[name], len(self._records[name])) for name in sorted(self._infos)]

    def add_target(self, info: TargetInfo) -> None:
        known = self._infos.get(info.target.id)
        if known != info and known in (None, TargetInfo(info.target)):
            self._infos[info.target.id] = info
            self.changed = True

    def keys(self, target_id: str) -> list[str]:
        return sorted(self._records[target_id])

    def bans(self, target_id: str) -> dict[str, Bans]:
        return dict(self._bans[target_id])

    def read(self, target_id: str, keys: Sequence[str]) -> list[bytes | None]:
        return [self._records[target_id].get(key) for key in keys]

    def read_attachment(self, digest: str) -> bytes | None:
        return self._attachments.get(digest) or (self._base.read_attachment(digest) if self._base else None)

    def _entries(self, target_id: str, keys: Sequence[str]) -> list[Entry]:
        return [Entry(self._records[target_id].get(key), self._bans[target_id].get(key, ())) for key in keys]

    def _swap(self, target_id: str, changes: Sequence[tuple[str, Change]]) -> list[bool]:
        return [self._apply(target_id, key, change) for key, change in changes]

    def _apply(self, target_id: str, key: str, change: Change) -> bool:
        if self._entries(target_id, [key]) != [change.before]:
            return False
        if change.after.data is None:
            self._records[target_id].pop(key, None)
        else:
            self._records[target_id][key] = change.after.data
        if change.after.bans:
            self._bans[target_id][key] = change.after.bans
        self._attachments |= {digest: data for digest, data in change.attachments.items() if data}
        self.changed = True
        return True

    def _drop_target(self, target_id: str) -> None:
        self.changed |= self._infos.pop(target_id, None) is not None
