"""A redis-server for one command alone, which listens only on a unix socket and keeps nothing."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from socket import AF_UNIX, socket
from typing import TextIO
from urllib.parse import quote

from pretune.cache.scratch import scratch_folder
from pretune.schema.errors import PretuneError
from pretune.worker import children

MAX_FOLDER_BYTES = 70  # a socket's whole path must fit in 108
START_S = 30


def find_redis_server() -> str:
    beside_python = str(Path(sys.executable).parent)  # an environment that is used without being activated
    program = shutil.which("redis-server") or shutil.which("redis-server", path=beside_python)
    if program is None:
        raise PretuneError(
            "redis-server is not on PATH. Install it with `sudo apt-get install redis-server` or"
            " `conda install -c conda-forge redis-server`, or set PRETUNE_URL to a Redis that is running"
        )
    return program


@contextmanager
def private_redis(log: TextIO) -> Iterator[str]:
    """Yields its URL. The socket is in a folder that only this user can enter."""
    program = find_redis_server()
    plain = (
        len(os.fsencode(tempfile.gettempdir())) <= MAX_FOLDER_BYTES
        and quote(tempfile.gettempdir()) == tempfile.gettempdir()
    )
    with scratch_folder("redis", None if plain else "/tmp") as folder:
        path = folder / "redis.sock"
        options = ["--port", "0", "--unixsocket", str(path), "--save", "", "--loglevel", "warning"]
        process = children.spawn([program, *options], cwd=folder, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_S
            while not _listens(path):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise PretuneError(f"redis-server did not start; see {log.name}")
                time.sleep(0.005)
            yield f"unix://{path}"
        finally:
            children.kill(process)


def _listens(path: Path) -> bool:
    """The file alone does not say so: it appears at `bind`, and connections are refused until `listen`."""
    with socket(AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
