"""Writing a file so that a reader sees the old one or the new one, whatever happens to the writer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pretune.cache.scratch import draft_beside
from pretune.schema.errors import BadInput


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, or of what it links to, if the block ends well."""
    final = Path(os.path.realpath(path))
    try:
        if final.exists() and not final.is_file():
            raise BadInput(f"cannot write {path}: it is not a regular file")
        with draft_beside(final) as (draft, file):
            if final.exists():
                draft.chmod(final.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(final)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from error
