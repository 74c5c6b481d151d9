"""Signals, ending and temporary files, with programs that need no PyTorch."""

import os
import pty
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pretune.programs import program
from pretune.programs.handover import Orders
from tests.support.redis_server import eventually

ROOT = Path(__file__).parents[2]
RUN = (sys.executable, "-m", "pretune", "run", "--")
LISTENER = """
import os, signal, sys
wanted = {signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
with open(sys.argv[1], "w", buffering=1) as log:
    print("ready", file=log)
    while (number := signal.sigwait(wanted)) != signal.SIGTERM:
        print(number.name, file=log)
"""
# Gives the command a controlling terminal, and undoes a shell's ignoring of signals in the background.
ON_TERMINAL = """
import os, signal, sys
os.login_tty(0)
for number in (signal.SIGINT, signal.SIGQUIT):
    signal.signal(number, signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_each_signal_arrives_once_however_it_is_sent(tmp_path):
    log, (keyboard, terminal) = tmp_path / "log", pty.openpty()
    log.touch()
    command = [sys.executable, "-c", ON_TERMINAL, *RUN, sys.executable, "-c", LISTENER, log]
    run, expected = subprocess.Popen(command, stdin=terminal, cwd=ROOT), ["ready"]

    def arrives(name):
        expected.append(name)
        eventually(lambda: len(log.read_text().split()) >= len(expected))

    try:
        eventually(lambda: log.read_text(), 60)
        for name, key in (("SIGINT", b"\x03"), ("SIGQUIT", b"\x1c")) * 2:
            number = signal.Signals[name]
            for send, where, what in (
                (os.write, keyboard, key),
                (os.kill, run.pid, number),
                (os.killpg, run.pid, number),
            ):
                send(where, what)
                arrives(name)
                for _ in range(2):  # by now `run` has dealt with it, and a copy would have come
                    run.send_signal(signal.SIGUSR1)
                    arrives("SIGUSR1")
        run.terminate()
        assert run.wait(30) == 0
        assert log.read_text().split() == expected
    finally:
        if run.poll() is None:
            os.killpg(run.pid, signal.SIGKILL)
        run.wait()
        os.close(keyboard)
        os.close(terminal)


def test_a_program_that_stays_after_enough_steps_is_ended(monkeypatch):
    monkeypatch.setattr(program, "GRACE_S", 0.1)
    stubborn = 'trap "" TERM; touch "${PRETUNE_RUN%/*}/enough"; exec sleep 600'
    with program.finished_run(program.UserProgram(["sh", "-c", stubborn], {}), Orders(1)) as finished:
        assert (finished.status, finished.cut_short) == (0, True)


@pytest.mark.slow
def test_the_folder_of_a_killed_run_is_removed_by_the_next(tmp_path):
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}, "cwd": ROOT}
    assert subprocess.run([*RUN, "sh", "-c", "kill -9 $PPID"], **options).returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob("pretune-run-*"))) == 1
    subprocess.run([*RUN, "true"], check=True, **options)
    assert not list(tmp_path.glob("pretune-run-*"))


@pytest.mark.parametrize("room", [0, 16])
def test_no_room_for_temporary_files_is_said_before_the_program_runs(room):
    done = subprocess.run(
        [*RUN, "echo", "started"],
        cwd=ROOT,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)
    assert "cannot write temporary files" in done.stderr and "TMPDIR" in done.stderr
