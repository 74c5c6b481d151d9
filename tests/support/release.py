"""The first release, out of git's history, to run beside today's code."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support.programs import missing, need_program, wrap_program

COMMIT = "6ba80fe"

# Its `tune` connects as soon as Redis's socket file is there, which on a busy machine is before Redis listens.
NAME_THE_SOCKET_LATE = """
import socket, time

at, server = sys.argv.index("--unixsocket") + 1, os.getpid()
path = sys.argv[at]
sys.argv[at] += ".new"
if not os.fork():
    while os.getppid() == server and socket.socket(socket.AF_UNIX).connect_ex(sys.argv[at]):
        time.sleep(0.005)
    os.rename(sys.argv[at], path)
    sys.exit()
"""


class Release:
    """Its `pretune` and its planted faults, unpacked in `folder`. A process that starts there imports those."""

    def __init__(self, folder):
        command = [need_program("git"), "archive", COMMIT, "pretune", "tests/support/faults"]
        archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
        if archive.returncode:
            missing(f"the commit {COMMIT}, which a shallow clone or a source archive lacks,")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        self.folder = Path(folder)
        self._path = wrap_program("redis-server", NAME_THE_SOCKET_LATE, self.folder)

    def python(self, *arguments, status=0, **env):
        """What Python printed. Warnings are errors, since that is how a runtime tells of what it cannot read."""
        done = subprocess.run(
            [sys.executable, "-W", "error::RuntimeWarning", *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": str(self.folder), "PATH": self._path} | env,
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def pretune(self, *arguments, **options):
        return self.python("-m", "pretune", *arguments, **options)
