import signal

from pretune.cache.atomic import replacing
from pretune.cache.scratch import scratch_folder

KILLED = """
import os, sys
from pathlib import Path
from pretune.cache.atomic import replacing
from pretune.cache.scratch import scratch_folder

with scratch_folder("test") as folder, replacing(Path(sys.argv[1], "killed")) as file:
    (folder / "note").write_text("left")
    os.kill(os.getpid(), 9)
"""


def test_what_a_kill_leaves_is_swept_and_nothing_else(tmp_path, python, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    (tmp_path / "pretune-of-the-user").mkdir()
    (tmp_path / ".download.part").touch()
    with scratch_folder("live") as live, replacing(tmp_path / "live"):
        kept = set(tmp_path.iterdir())
        python("-c", KILLED, tmp_path, status=-signal.SIGKILL)
        assert live.exists() and len(set(tmp_path.iterdir()) - kept) == 2
        with scratch_folder("next"), replacing(tmp_path / "next"):
            pass
        assert set(tmp_path.iterdir()) == kept | {tmp_path / "next"}
    assert {path.name for path in tmp_path.iterdir()} == {"pretune-of-the-user", ".download.part", "live", "next"}
