"""Temporary folders and files that do not pile up: the next process to make one removes those of the dead.

An owner holds a lock on a file, which the kernel releases however the owner ends. Process ids would not do, since
containers that share a folder do not share those.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

_OWNER = ".owner"
_DRAFT = ".pretune.part"


@contextmanager
def scratch_folder(kind: str) -> Iterator[Path]:
    """A folder `pretune-KIND-*` that only this user can enter, in TMPDIR. It holds one hidden file."""
    for owner in Path(tempfile.gettempdir()).glob(f"pretune-*/{_OWNER}"):
        _if_abandoned(owner, partial(shutil.rmtree, owner.parent))
    with (
        tempfile.TemporaryDirectory(prefix=f"pretune-{kind}-", ignore_cleanup_errors=True) as folder,
        _owned(Path(folder, _OWNER + ".new")),
    ):
        Path(folder, _OWNER + ".new").rename(Path(folder, _OWNER))  # so that it is never seen unlocked
        yield Path(folder)


@contextmanager
def draft_beside(final: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A hidden file in the folder of `final`, open for writing. It is removed unless the block renames it."""
    for draft in final.parent.glob(f".*{_DRAFT}"):
        _if_abandoned(draft, draft.unlink)
    while True:
        draft = final.parent / f".{final.name[:50]}.{os.urandom(4).hex()}{_DRAFT}"
        with _owned(draft) as file:
            if not draft.exists():  # swept in the instant before it was locked
                continue
            try:
                yield draft, file
            finally:
                draft.unlink(missing_ok=True)
            return


def _owned(path: Path) -> BinaryIO:
    file = path.open("xb")
    with suppress(OSError):  # where there are no locks, nothing is swept either
        fcntl.flock(file, fcntl.LOCK_EX)
    return file


def _if_abandoned(path: Path, remove: Callable[[], None]) -> None:
    with suppress(OSError), os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        if os.fstat(file.fileno()).st_uid == os.geteuid():
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            remove()
