"""The first release, out of git's history, to run beside today's code."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support.programs import missing, need_program

COMMIT = "6ba80fe"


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

    def python(self, *arguments, status=0, **env):
        """What Python printed. Warnings are errors, since that is how a runtime tells of what it cannot read."""
        done = subprocess.run(
            [sys.executable, "-W", "error::RuntimeWarning", *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": str(self.folder)} | env,
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def pretune(self, *arguments, **options):
        return self.python("-m", "pretune", *arguments, **options)
