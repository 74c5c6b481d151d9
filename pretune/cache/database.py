"""Plans in an SQLite file.

It uses the rollback journal: a write-ahead log would rule out homes that are read-only or on a network.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

from pretune.cache.reading import Bans, KnownTarget
from pretune.cache.stored import holdings
from pretune.cache.writing import Change, Entry, Store
from pretune.schema import wire
from pretune.schema.errors import BadInput, DamagedData, NewerVersion
from pretune.schema.target import Target, TargetInfo

VERSION = 2
_SCHEMA = files(__package__).joinpath("database.sql").read_text()
_NOT_DAMAGE = ("BUSY", "LOCKED", "CANTOPEN", "READONLY", "IOERR", "FULL", "PERM")  # of SQLite's errors

# What SQLite's own check lets pass: a column under another name, and a value that is not of its kind.
_ODD_ROWS = """
    SELECT 1 FROM records WHERE typeof(data) != 'blob' OR typeof(attached) != 'text' OR has_baseline NOT IN (0, 1)
    UNION ALL SELECT 1 FROM targets WHERE typeof(id) != 'text' OR typeof(info) NOT IN ('blob', 'null')
    UNION ALL SELECT 1 FROM bans WHERE typeof(ids) != 'text' OR length(ids) % 13 != 12 OR ids GLOB '*[^0-9a-f ]*'
    UNION ALL SELECT digest AND uses AND data FROM attachments WHERE 0"""


class Database(Store):
    """Use it on one thread, and not across a fork."""

    def __init__(self, path: Path, mode: str, wait_s: float = 600) -> None:
        self._path = path
        with self._errors():
            uri = f"{path.absolute().as_uri()}?mode={mode}"
            self.connection = sqlite3.connect(uri, timeout=wait_s, isolation_level=None, uri=True)
        self.connection.text_factory = lambda text: text.decode("latin-1")

    @classmethod
    def in_memory(cls, image: bytes | None = None) -> Self:
        """With the bytes of a database's file, or else empty."""
        plans = cls(Path("plans"), "memory")
        if image:
            plans.connection.deserialize(image)
        else:
            plans.connection.executescript(f"{_SCHEMA} PRAGMA user_version = {VERSION};")
        return plans

    @property
    def version(self) -> int:
        """0 until a writer has committed."""
        [(version,)] = self.run("PRAGMA user_version")
        if version > VERSION:
            raise NewerVersion(f"{self._path} has format {version} and this release reads {VERSION}: upgrade pretune")
        return int(version)

    def is_sound(self, *, thorough: bool) -> bool:
        """A search through a damaged index just misses, so a file is checked before it is believed. Only a thorough
        check reads the attachments, which are most of it."""
        try:
            if self.version < 1:
                return not self.version and not self.run("SELECT 1 FROM sqlite_master")
            tables = [""] if thorough else ["(targets)", "(records)", "(bans)"]
            whole = all(self.run(f"PRAGMA integrity_check{table}") == [("ok",)] for table in tables)
            return whole and not self.run(_ODD_ROWS)
        except NewerVersion:
            raise
        except DamagedData:
            return False

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """The caller keeps other writers out. Closing the database undoes one that did not end well."""
        schema = "" if self.version else _SCHEMA
        with self._errors():  # pages stay in memory, since writing one shuts readers out until the commit
            self.connection.executescript(f"PRAGMA cache_spill = OFF; BEGIN IMMEDIATE; {schema}")
        yield
        self.run("COMMIT")

    def close(self) -> None:
        self.connection.close()

    def targets(self) -> list[KnownTarget]:
        rows = self.run(
            "SELECT id, info, count(key), total(NOT has_baseline) FROM targets LEFT JOIN records ON target = id"
            " WHERE info NOT NULL GROUP BY id ORDER BY id"
        )
        return [KnownTarget(target_info(name, info), count, None, int(untimed)) for name, info, count, untimed in rows]

    def add_target(self, info: TargetInfo) -> None:
        self.run(
            "INSERT INTO targets (id, info) VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET info = excluded.info"
            " WHERE info IS NULL OR (info = ? AND info != excluded.info)",
            *(info.target.id, wire.pack(info), wire.pack(TargetInfo(info.target))),
        )

    def keys(self, target_id: str) -> list[str]:
        return [key for (key,) in self.run("SELECT key FROM records WHERE target = ? ORDER BY key", target_id)]

    def bans(self, target_id: str) -> dict[str, Bans]:
        rows = self.run("SELECT key, ids FROM bans WHERE target = ?", target_id)
        return {key: tuple(ids.split()) for key, ids in rows}

    def read(self, target_id: str, keys: Sequence[str]) -> list[bytes | None]:
        return self._column("CAST(data AS BLOB) FROM records", target_id, keys)

    def read_attachment(self, digest: str) -> bytes | None:
        try:
            rows = self.run("SELECT CAST(data AS BLOB) FROM attachments WHERE digest = ?", digest)
        except DamagedData as error:
            rows, self.damage = [], str(error)
        return rows[0][0] if rows else None

    def _column(self, source: str, target_id: str, keys: Sequence[str]) -> list[Any]:
        query = f"SELECT key, {source} WHERE target = ? AND key IN ({','.join('?' * len(keys))})"
        return list(map(dict(self.run(query, target_id, *keys)).get, keys))

    def _entries(self, target_id: str, keys: Sequence[str]) -> list[Entry]:
        bans = (tuple((ids or "").split()) for ids in self._column("ids FROM bans", target_id, keys))
        return list(map(Entry, self.read(target_id, keys), bans))

    def _swap(self, target_id: str, changes: Sequence[tuple[str, Change]]) -> list[bool]:
        """With other writers out, only an earlier change of the same batch can have overtaken one."""
        changed: set[str] = set()
        made = []
        for key, (before, after, attachments, _) in changes:
            made.append(key not in changed)
            if key in changed:
                continue
            changed.add(key)
            where = "FROM records WHERE target = ? AND key = ?"
            gone = self.run(f"SELECT attached {where}", target_id, key)
            self.run(f"DELETE {where}", target_id, key)
            if after.data is not None:
                digests, has_baseline = holdings(after.data)
                row = target_id, key, " ".join(digests), has_baseline, after.data
                self.run("INSERT INTO records VALUES (?, ?, ?, ?, ?)", *row)
                for digest in digests:
                    self._hold(digest, attachments.get(digest))
            for digest in (digest for (attached,) in gone for digest in attached.split()):
                self._release(digest)
            if after.bans != before.bans:
                self.run("INSERT OR REPLACE INTO bans VALUES (?, ?, ?)", target_id, key, " ".join(after.bans))
        return made

    def _hold(self, digest: str, code: bytes | None) -> None:
        again = "ON CONFLICT (digest) DO UPDATE SET uses = uses + 1, data = coalesce(excluded.data, data)"
        self.run(f"INSERT INTO attachments VALUES (?, 1, ?) {again}", digest, code)

    def _release(self, digest: str) -> None:
        self.run("UPDATE attachments SET uses = uses - 1 WHERE digest = ?", digest)
        self.run("DELETE FROM attachments WHERE digest = ? AND uses <= 0", digest)

    def _drop_target(self, target_id: str) -> None:
        self.run("UPDATE targets SET info = NULL WHERE id = ?", target_id)

    def run(self, statement: str, *values: object) -> list[Any]:
        with self._errors():
            return self.connection.execute(statement, values).fetchall()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # a message may quote the damaged bytes
            if getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_").startswith(_NOT_DAMAGE):
                raise BadInput(f"cannot use the plans in {self._path}: {error}") from error
            raise DamagedData(f"{self._path} is damaged; the next command that changes plans rebuilds it") from error


def target_info(target_id: str, data: bytes) -> TargetInfo:
    with suppress(DamagedData):
        return wire.unpack(data, TargetInfo, "target")
    return TargetInfo(Target.parse(target_id))
