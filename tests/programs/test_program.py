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
from pretune.programs.processes import is_alive
from pretune.schema.errors import PretuneError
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


HOLDER = """
import atexit, os, pathlib, signal, subprocess, sys, threading, time
from pretune.programs.holding import hold, hold_for_good

def harm(*_):
    pathlib.Path("harmed").touch()

def work():
    try:
        (folder / f"{os.getpid()}.stepping").touch()
        print("printed", end="")
        log.write("logged")
        hold(folder)
        log.write(", resumed")
        hold_for_good(folder)
    finally:
        harm()

folder, log = pathlib.Path(os.environ["PRETUNE_RUN"]).parent, open("log", "w")
atexit.register(harm)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
    signal.signal(number, harm)
helper = subprocess.Popen(["sleep", "600"], start_new_session=True, env={"PATH": os.environ["PATH"]})
pathlib.Path("pids").write_text(f"{os.getpid()} {helper.pid}")
threading.Thread(target=work).start()
time.sleep(600)
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Starts HOLDER from a shell script, in which it is called `holder`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("holder.py").write_text(HOLDER)
    return lambda script: ["bash", "-c", script.replace("holder", f"{sys.executable} holder.py")]


def survivors():
    return [pid for pid in map(int, Path("pids").read_text().split()) if is_alive(pid)]


@pytest.mark.parametrize(
    "script",
    [
        "exec holder",
        "trap 'touch harmed' EXIT TERM; holder; touch harmed",
        "until holder; do touch harmed; done",
        "holder | cat",
        "(sleep 0.3; setsid holder) &",
    ],
)
def test_all_of_a_held_program_ends_and_none_of_its_code_runs(launch, script, capfd):
    with program.started(program.UserProgram(launch(script), {}), Orders(most_steps=1)) as running:
        assert running.wait() and Path("log").read_text() == "logged"
        running.resume()
        assert running.wait() and running.status == 0 and len(survivors()) == 2
    assert not survivors() and not Path("harmed").exists()
    assert (Path("log").read_text(), capfd.readouterr().out) == ("logged, resumed", "printed")


def test_a_background_process_that_one_look_misses_is_still_awaited(launch, monkeypatch):
    missed, look = [[]], program.processes_of
    monkeypatch.setattr(program, "processes_of", lambda *given: missed.pop() if missed else look(*given))
    with program.started(program.UserProgram(launch("(sleep 1; holder) &"), {}), Orders(most_steps=1)) as running:
        assert running.wait() and not missed


def test_a_process_that_lags_is_waited_for_but_not_for_ever(launch, monkeypatch):
    monkeypatch.setattr(program, "GRACE_S", 0.2)
    script = 'touch "${PRETUNE_RUN%/*}/$$.stepping"; holder; touch harmed'
    with program.started(program.UserProgram(launch(script), {}), Orders(most_steps=1)) as running:
        assert running.wait()
    assert not survivors() and not Path("harmed").exists()


def test_a_process_whose_command_is_gone_kills_itself():
    code = "import pathlib, pretune.programs.holding as h; h.hold(pathlib.Path('gone'))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == -signal.SIGKILL


def test_a_python_that_cannot_be_served_is_ended_if_steps_were_asked_for(launch):
    Path("torch.py").touch()
    command = [sys.executable, "-c", "import torch, time; time.sleep(600)"]
    with (
        pytest.raises(PretuneError, match="not enabled in"),
        program.started(program.UserProgram(command, {}), Orders(most_steps=1)) as running,
    ):
        running.wait()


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
