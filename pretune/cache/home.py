"""The plans that persist on one machine with no Redis: an SQLite database in PRETUNE_HOME.

An older home has a snapshot there. It is read until there is a database, and the first writer copies it in.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pretune.cache.atomic import replacing
from pretune.cache.reading import PlanReader
from pretune.cache.salvage import Salvage, envelopes_in
from pretune.cache.signing import NO_KEYS, Keyring
from pretune.cache.snapshot import Snapshot
from pretune.cache.transfer import copy_records
from pretune.cache.writing import Store
from pretune.schema.errors import BadInput, DamagedData, NewerVersion

if TYPE_CHECKING:  # a process that has Redis needs no sqlite3
    from pretune.cache.database import Database

DATABASE_NAME = "plans.sqlite"
SNAPSHOT_NAME = "plans.snapshot"
_COARSEST_CLOCK_S = 2.0  # of file systems

FileState = tuple[int, ...]
Checked = dict[FileState, bytes | None]  # the state in which a database was last checked, and its rebuilt bytes if any


def open_home(
    home: Path, keyring: Keyring = NO_KEYS, wait_s: float = 600, checked: Checked | None = None
) -> PlanReader:
    """The plans as they are now; none, if nothing was ever saved. A read waits only while a writer commits.

    Whoever opens a home often passes the same `checked` each time, so that a file is checked once until it changes.
    """
    from pretune.cache.database import Database

    stored = _open_database(home / DATABASE_NAME, wait_s, {} if checked is None else checked)
    plans = stored or _open_snapshot(home) or Database.in_memory()
    plans.keyring = keyring
    return plans


def settled_state(home: Path) -> list[FileState] | None:
    """What any change to the plans will change. None if they changed so lately that the next might not show."""
    state = [_state(f"{home}/{name}") for name in (DATABASE_NAME, SNAPSHOT_NAME)]
    return None if any(each and time.time() < each[0] / 1e9 + _COARSEST_CLOCK_S for each in state) else state


@contextmanager
def edit_home(home: Path, keyring: Keyring = NO_KEYS, *, check: bool = True) -> Iterator[Store]:
    """A store whose changes are saved together if the block ends well. Other writers wait meanwhile."""
    from pretune.cache.database import VERSION, Database

    with ExitStack() as stack:
        try:
            home.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((home / "plans.lock").open("ab")), fcntl.LOCK_EX)
            damage = _rebuild_if_damaged(home / DATABASE_NAME) if check else None
        except OSError as error:
            raise BadInput(f"cannot keep plans in {home}: {error.strerror}; set PRETUNE_HOME") from error
        plans = stack.enter_context(Database(home / DATABASE_NAME, "rwc"))
        plans.keyring, plans.damage = keyring, damage
        with plans.transaction():
            if plans.version < VERSION:
                _copy_in_snapshot(home, plans)
                plans.run(f"PRAGMA user_version = {VERSION}")
            yield plans


def _state(path: str | Path) -> FileState:
    with suppress(FileNotFoundError):
        found = os.stat(path)  # noqa: PTH116 - every miss pays for this, and a Path is slow
        return found.st_mtime_ns, found.st_ctime_ns, found.st_ino, found.st_size
    return ()


def _open_database(path: Path, wait_s: float, checked: Checked) -> Database | None:
    """None until a writer has committed. A damaged file is rebuilt in memory."""
    from pretune.cache.database import Database
    from pretune.cache.recovery import rebuilt

    if not path.exists():
        return None
    with ExitStack() as stack:
        plans = stack.enter_context(Database(path, "rw", wait_s))  # to undo what a killed writer began, if it may
        if (state := _state(path)) not in checked:
            checked.clear()
            checked[state] = None if plans.is_sound(thorough=False) else rebuilt(path)
        if image := checked[state]:
            plans = Database.in_memory(image)
            plans.damage = f"{path} is damaged: its whole records are used, and the next change of plans rebuilds it"
        elif not plans.version:
            return None
        else:
            stack.pop_all()
        return plans


def _rebuild_if_damaged(path: Path) -> str | None:
    from pretune.cache.database import Database
    from pretune.cache.recovery import rebuilt

    with Database(path, "rwc") as plans:
        if plans.is_sound(thorough=True):
            return None
    with replacing(path) as file:
        file.write(rebuilt(path))
        kept = shutil.copy(path, f"{path}.damaged")
    return f"{path} was damaged, and has been rebuilt from what was whole. The old file is {kept}"


def _copy_in_snapshot(home: Path, plans: Database) -> None:
    """Format 1 of the database lists, by fingerprint, the snapshots and records that it has copied. Those stay out,
    since they may have been forgotten or retuned."""
    plans.run("CREATE TABLE IF NOT EXISTS taken_in (fingerprint)")
    copied = {fingerprint for (fingerprint,) in plans.run("SELECT * FROM taken_in")}
    plans.run("DROP TABLE taken_in")
    source: Snapshot | Salvage | None
    try:
        source = _open_snapshot(home)
    except NewerVersion:
        raise
    except DamagedData:
        source = Salvage(envelopes_in((home / SNAPSHOT_NAME).read_bytes()))
        source.damage = f"{home / SNAPSHOT_NAME} is damaged: its whole records are kept, and its bans are lost"
        if not source.targets():
            raise
    if source is None:
        return
    with source:
        for known in source.targets():
            new = [(key, data) for key, data in source.contents(known.id) if _fingerprint(data) not in copied]
            if new or not copied:
                plans.add_target(known.info)
            banned = plans.bans(known.id)
            for key, plan_ids in source.bans(known.id).items():
                if not set(plan_ids).issubset(banned.get(key, ())):
                    plans.ban(known.id, key, plan_ids)
            contested = plans.restore(known.id, new, source)
            copy_records(source, plans, known.id, contested, replace="worse")
    plans.damage = source.damage or plans.damage


def _fingerprint(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)


def _open_snapshot(home: Path) -> Snapshot | None:
    try:
        return Snapshot(home / SNAPSHOT_NAME)
    except NewerVersion:
        raise
    except DamagedData as error:
        remedy = "`pretune tune` keeps what is whole in it, if anything is; to start afresh, delete that file"
        raise DamagedData(f"{error}. {remedy}") from error
    except BadInput as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise
