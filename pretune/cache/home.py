"""The plans that persist on one machine with no Redis: an SQLite database in PRETUNE_HOME.

Format 1 kept them in a snapshot there. That file is read until there is a database, is taken in by the next writer
whenever it has changed, and is never touched, since an earlier release may share the home.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pretune.cache.reading import PlanReader
from pretune.cache.salvage import Salvage
from pretune.cache.signing import NO_KEYS, Keyring
from pretune.cache.snapshot import Snapshot
from pretune.cache.writing import Store
from pretune.schema.errors import BadInput, DamagedData, NewerVersion

DATABASE_NAME = "plans.sqlite"
SNAPSHOT_NAME = "plans.snapshot"
_COARSEST_CLOCK_S = 2.0  # of file systems


def open_home(home: Path, keyring: Keyring = NO_KEYS, wait_s: float = 600) -> PlanReader:
    """The plans as they are now; none, if nothing was ever saved. A read waits only while a writer commits."""
    from pretune.cache.database import Database  # a process that has Redis needs no sqlite3

    plans = Database.to_read(home / DATABASE_NAME, wait_s) or _open_snapshot(home) or Database.empty()
    plans.keyring = keyring
    return plans


def settled_state(home: Path) -> list[tuple[int, ...]] | None:
    """What any change to the plans will change. None if they changed so lately that the next might not show."""
    state: list[tuple[int, ...]] = [(), ()]
    for place, name in enumerate((DATABASE_NAME, SNAPSHOT_NAME)):
        with suppress(FileNotFoundError):
            found = os.stat(f"{home}/{name}")  # noqa: PTH116 - every miss pays for this, and a Path is slow
            if time.time() < found.st_mtime + _COARSEST_CLOCK_S:
                return None
            state[place] = (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return state


@contextmanager
def edit_home(home: Path, keyring: Keyring = NO_KEYS) -> Iterator[Store]:
    """A store whose changes are saved together if the block ends well. Other writers wait meanwhile."""
    from pretune.cache.database import Database

    with ExitStack() as stack:
        try:
            home.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((home / "plans.lock").open("ab")), fcntl.LOCK_EX)
            for left_by_a_killed_writer in home.glob(f".{SNAPSHOT_NAME}.{'?' * 8}.part"):
                left_by_a_killed_writer.unlink()
        except OSError as error:
            raise BadInput(f"cannot keep plans in {home}: {error.strerror}; set PRETUNE_HOME") from error
        plans = stack.enter_context(Database.editing(home / DATABASE_NAME))
        plans.keyring = keyring
        snapshot: Snapshot | Salvage | None
        try:
            snapshot = _open_snapshot(home)
        except NewerVersion:
            raise
        except DamagedData as error:
            snapshot = Salvage(home / SNAPSHOT_NAME, error)
        if snapshot:
            with snapshot:
                plans.take_in(snapshot)
        yield plans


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
