"""Plans in an SQLite file, where the cost of a change follows its size.

It uses the rollback journal: a write-ahead log would rule out homes that are read-only or on a network.
"""

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

from pretune.cache.reading import Bans, KnownTarget, batches
from pretune.cache.salvage import Salvage
from pretune.cache.snapshot import Snapshot
from pretune.cache.stored import holdings, key_of, without_plans
from pretune.cache.transfer import copy_records
from pretune.cache.writing import Change, Entry, Store
from pretune.schema import wire
from pretune.schema.errors import BadInput, DamagedData, NewerVersion
from pretune.schema.target import Target, TargetInfo

VERSION = 1
_SCHEMA = files(__package__).joinpath("database.sql").read_text()

# SQLite checks no bytes, and a search through a damaged index just misses. It ends beside the damage, though: so the
# entries on both sides are compared with their rows.
_NEIGHBOUR = """SELECT (target, key) IS (SELECT target, key FROM records AS own WHERE own.rowid = found.rowid)
    FROM records AS found WHERE (target, key) {0} (?, ?) ORDER BY target {1}, key {1} LIMIT 1"""
_NEIGHBOURS = " UNION ALL ".join(f"SELECT * FROM ({_NEIGHBOUR.format(*side)})" for side in (("<", "DESC"), (">", "")))


class Database(Store):
    """Use it on one thread, and not across a fork."""

    def __init__(self, path: Path, mode: str, wait_s: float) -> None:
        self._path = path
        self._writing = False
        with self._errors():
            uri = f"{path.absolute().as_uri()}?mode={mode}"
            self._connection = sqlite3.connect(uri, timeout=wait_s, isolation_level=None, uri=True)
        self._connection.text_factory = lambda text: text.decode("latin-1")

    @classmethod
    def empty(cls) -> Self:
        plans = cls(Path("empty"), "memory", 0)
        plans._connection.executescript(_SCHEMA)
        return plans

    @classmethod
    def to_read(cls, path: Path, wait_s: float) -> Self | None:
        """None until a writer has committed."""
        if not path.exists():
            return None
        plans, ready = cls(path, "rw", wait_s), False  # to undo what a killed writer began; read-only if it must be
        try:
            ready = plans._has_tables()
        finally:
            if not ready:
                plans.close()
        return plans if ready else None

    @classmethod
    @contextmanager
    def editing(cls, path: Path) -> Iterator[Self]:
        """One transaction. The caller keeps other writers out."""
        with cls(path, "rwc", 600) as plans:
            plans._writing = True
            schema = "" if plans._has_tables() else _SCHEMA
            with plans._errors():  # pages stay in memory, since writing one shuts readers out until the commit
                plans._connection.executescript(f"PRAGMA cache_spill = OFF; BEGIN IMMEDIATE; {schema}")
            yield plans
            plans._run("COMMIT")

    def close(self) -> None:
        self._connection.close()

    def targets(self) -> list[KnownTarget]:
        rows = self._run("SELECT id, info, records, with_baseline FROM targets WHERE info NOT NULL ORDER BY id")
        return [KnownTarget(_info(name, info), count, None, count - complete) for name, info, count, complete in rows]

    def add_target(self, info: TargetInfo) -> None:
        self._run(
            "INSERT INTO targets (id, info) VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET info = excluded.info"
            " WHERE info IS NULL OR (info = ? AND info != excluded.info)",
            *(info.target.id, wire.pack(info), wire.pack(TargetInfo(info.target))),
        )

    def keys(self, target_id: str) -> list[str]:
        query = "SELECT {} FROM records {} WHERE target = ?"
        indexed, own = (sorted(self._run(query.format("key", way), target_id)) for way in ("", "NOT INDEXED"))
        if indexed != own:
            self._meet_damage()
            own = self._run(query.format("coalesce(key_of(data, target), key)", "NOT INDEXED"), target_id)
        return sorted(key for (key,) in own)

    def bans(self, target_id: str) -> dict[str, Bans]:
        rows = self._run("SELECT key, ids FROM bans WHERE target = ?", target_id)
        return {key: tuple(ids.split()) for key, ids in rows}

    def read(self, target_id: str, keys: Sequence[str]) -> list[bytes | None]:
        query = "SELECT key, CAST(data AS BLOB) FROM records {} WHERE target = ? AND key IN ({})"
        places = ",".join("?" * len(keys))
        found = dict(self._run(query.format("", places), target_id, *keys))
        if any((0,) in self._run(_NEIGHBOURS, *(target_id, key) * 2) for key in keys if key not in found):
            self._meet_damage()
            found |= dict(self._run(query.format("NOT INDEXED", places), target_id, *keys))
        return [found.get(key) for key in keys]

    def read_attachment(self, digest: str) -> bytes | None:
        rows = self._run("SELECT CAST(data AS BLOB) FROM attachments WHERE digest = ?", digest)
        return rows[0][0] if rows else None

    def take_in(self, snapshot: Snapshot | Salvage) -> None:
        """Add what is new in a snapshot since it was last taken in, be it readable or not."""
        if not self._is_new(snapshot.digest.encode()):
            return
        for known in snapshot.targets():
            self.add_target(known.info)
            for key, plan_ids in snapshot.bans(known.id).items():
                self.ban(known.id, key, plan_ids)
            held, bans, contested = set(self.keys(known.id)), self.bans(known.id), []
            for batch in batches(item for item in snapshot.contents(known.id) if self._is_new(item[1])):
                contested += [key for key, _ in batch if key in held]
                changes = [
                    (key, Change(Entry(None, ()), Entry(left, ()), snapshot.attachments_of(left)))
                    for key, data in batch
                    if key not in held and (left := _less(data, bans.get(key)))
                ]
                self._swap(known.id, changes)
            copy_records(snapshot, self, known.id, contested, replace="worse")
        self.damage = snapshot.damage or self.damage

    def _is_new(self, data: bytes) -> bool:
        fingerprint = int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)
        before = self._connection.total_changes
        self._run("INSERT OR IGNORE INTO taken_in VALUES (?)", fingerprint)
        return self._connection.total_changes > before

    def _entries(self, target_id: str, keys: Sequence[str]) -> list[Entry]:
        query = f"SELECT key, ids FROM bans WHERE target = ? AND key IN ({','.join('?' * len(keys))})"
        bans = dict(self._run(query, target_id, *keys))
        stored = zip(keys, self.read(target_id, keys), strict=True)
        return [Entry(data, tuple(bans.get(key, "").split())) for key, data in stored]

    def _swap(self, target_id: str, changes: Sequence[tuple[str, Change]]) -> list[bool]:
        """With other writers out, only an earlier change of the same batch can have overtaken one."""
        changed: set[str] = set()
        made = []
        records = with_baseline = 0
        for key, (before, after, attachments, _) in changes:
            made.append(key not in changed)
            if key in changed:
                continue
            changed.add(key)
            where = "FROM records WHERE target = ? AND key = ?"
            gone = [] if before.data is None else self._run(f"SELECT attached, has_baseline {where}", target_id, key)
            if gone:
                self._run(f"DELETE {where}", target_id, key)
            if after.data is not None:
                digests, has_baseline = holdings(after.data)
                row = target_id, key, " ".join(digests), has_baseline, after.data
                self._run("INSERT INTO records VALUES (?, ?, ?, ?, ?)", *row)
                records, with_baseline = records + 1, with_baseline + has_baseline
                for digest in digests:
                    self._hold(digest, attachments.get(digest))
            for attached, had_baseline in gone:
                records, with_baseline = records - 1, with_baseline - had_baseline
                for digest in attached.split():
                    self._release(digest)
            if after.bans != before.bans:
                self._run("INSERT OR REPLACE INTO bans VALUES (?, ?, ?)", target_id, key, " ".join(after.bans))
        if changed:
            counts = "records = records + ?, with_baseline = with_baseline + ?"
            self._run(f"UPDATE targets SET {counts} WHERE id = ?", records, with_baseline, target_id)
        return made

    def _hold(self, digest: str, code: bytes | None) -> None:
        again = "ON CONFLICT (digest) DO UPDATE SET uses = uses + 1, data = coalesce(excluded.data, data)"
        self._run(f"INSERT INTO attachments VALUES (?, 1, ?) {again}", digest, code)

    def _release(self, digest: str) -> None:
        self._run("UPDATE attachments SET uses = uses - 1 WHERE digest = ?", digest)
        self._run("DELETE FROM attachments WHERE digest = ? AND uses <= 0", digest)

    def _drop_target(self, target_id: str) -> None:
        self._run("UPDATE targets SET info = NULL WHERE id = ?", target_id)

    def _meet_damage(self) -> None:
        """The damage may as well be in a row's own key, so a writer takes those from the records."""
        self._connection.create_function("key_of", 2, key_of, deterministic=True)
        if not self._writing:
            self.damage = f"an index in {self._path} is damaged, and its records were found without it"
            return
        self._run("DROP INDEX records_by_key")
        self._run("UPDATE records SET key = key_of(data, target) WHERE key != key_of(data, target)")
        self._run("CREATE INDEX records_by_key ON records (target, key)")
        self.damage = f"an index in {self._path} was damaged, and has been mended"

    def _has_tables(self) -> bool:
        [(version,)] = self._run("PRAGMA user_version")
        if version > VERSION:
            raise NewerVersion(f"{self._path} has format {version} and this release reads {VERSION}: upgrade pretune")
        return bool(version)

    def _run(self, statement: str, *values: object) -> list[Any]:
        try:
            return self._connection.execute(statement, values).fetchall()
        except sqlite3.DatabaseError:
            with self._errors():
                raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise BadInput(f"cannot use the plans in {self._path}: {error}") from error
        except sqlite3.DatabaseError as error:
            remedy = "sqlite3's .recover saves what is whole; to start afresh, delete that file"
            raise DamagedData(f"{self._path} is damaged: {error}. {remedy}") from error


def _info(target_id: str, data: bytes) -> TargetInfo:
    with suppress(DamagedData):
        return wire.unpack(data, TargetInfo, "target")
    return TargetInfo(Target.parse(target_id))


def _less(data: bytes, bans: Bans | None) -> bytes | None:
    with suppress(DamagedData):
        return without_plans(data, bans) if bans else data
    return data
