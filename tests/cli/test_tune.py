"""`pretune tune` with its private Redis."""

import json
import signal
from pathlib import Path

import pytest

from pretune.cache.connection import connect
from pretune.cache.home import open_home
from pretune.cli.private_redis import find_redis_server, private_redis
from pretune.schema.errors import PretuneError
from tests.support.faults.sitecustomize import HELD, RAISES
from tests.support.fleet import descendants, running, write_workload
from tests.support.programs import wrap_program
from tests.support.records import gemm
from tests.support.redis_server import eventually

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}

BIND_AND_PAUSE = """
import socket, time

socket.socket(socket.AF_UNIX).bind(sys.argv[sys.argv.index("--unixsocket") + 1])
time.sleep(0.5)
"""


def saved(home):
    with open_home(home) as plans:
        return {record.problem.m: record for record in plans.records("cpu")}


def rows(command):
    return [json.loads(line) for line in command.output.splitlines() if line.startswith("{")]


def test_with_no_gpu_the_demo_says_so_and_other_work_needs_the_flag(lab):
    demo = lab.run("tune", "demo", "--effort", "quick", **NO_GPU)
    assert demo.returncode == 0
    for words in ("There is no GPU", "baseline us", "speedup", "TFLOP/s", "0 failed", "No GPU was tuned"):
        assert words in demo.output
    for refused in [lab.start(*arguments, **NO_GPU) for arguments in (["tune", "resnet50"], ["worker"], ["target"])]:
        assert refused.wait(120) == 1
        assert "--device cpu" in refused.output and "Traceback" not in refused.output


def test_a_rerun_skips_what_is_tuned_unless_the_effort_is_higher(lab, cli, tmp_path, pretune_home):
    deep = tmp_path / ("long" * 30)
    deep.mkdir()
    arguments = "tune", write_workload(tmp_path / "w", [gemm(8)]), "--device", "cpu", "--json", "--effort"
    # These are meant for a shared Redis, and must not reach the private one.
    env = {"TMPDIR": str(deep), "PRETUNE_PASSWORD": "x", "PRETUNE_BROKER_URL": f"unix://{tmp_path}/absent.sock"}
    efforts = ("quick", "quick", "standard")
    [[first], [second], [third]] = (
        rows(lab.run(*arguments, effort, "--workspace-limit", "1MiB", **env)) for effort in efforts
    )
    assert [row["state"] for row in (first, second, third)] == ["tuned", "cached", "tuned"]
    assert second == first | {"state": "cached"}
    assert first["tried"] >= 4 and first["seconds"] > 0 and "NumPy" in first["plan"]
    evidence = saved(pretune_home)[8].evidence
    assert (evidence.effort, evidence.workspace_limit) == ("standard", 1 << 20)
    assert cli("status", "--json").targets["cpu"]["tuned"] == 1


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_run_leaves_no_process_and_a_rerun_resumes(lab, tmp_path, pretune_home, how, status):
    arguments = "tune", write_workload(tmp_path / "w", [gemm(8), gemm(HELD)]), "--device", "cpu", "--json"
    lab.switch("hold")
    command = lab.start(*arguments)
    eventually(lambda: lab.searches(HELD) and saved(pretune_home), 120)
    family = descendants(command.pid)
    [server] = (pid for pid in family if Path(f"/proc/{pid}/comm").read_text() == "redis-server\n")
    sockets = {
        str(link.readlink()).removeprefix("socket:[").rstrip("]") for link in Path(f"/proc/{server}/fd").iterdir()
    }
    tables = [Path("/proc/net/tcp"), *filter(Path.exists, [Path("/proc/net/tcp6")])]
    assert not sockets & {line.split()[9] for table in tables for line in table.read_text().splitlines()}

    command.send_signal(how)
    assert (command.wait(60), len(family)) == (status, 3)
    eventually(lambda: not any(map(running, family)))
    assert "Traceback" not in command.output
    lab.switch("hold", False)
    assert [row["state"] for row in rows(lab.run(*arguments))] == ["cached", "tuned"]


def test_a_failure_is_in_the_table_and_its_traceback_in_the_named_log(lab, tmp_path):
    lines = [
        {"op": "gemm", "dtype": "f32", "m": m, "n": 16, "k": 32, "name": "[/red]\x1b[2J"[: 6 + m]} for m in (4, RAISES)
    ]
    (tmp_path / "w").write_text("\n".join(map(json.dumps, lines)))
    command = lab.run("tune", tmp_path / "w", "--device", "cpu")
    assert command.returncode == 1
    assert "error: ValueError: a bug [bold]in the search" in command.output and "1 tuned" in command.output
    assert command.output.count("[/red]") == 2 and "\x1b" not in command.output
    assert "in faulty_tune" in Path(command.output.partition("log is ")[2].splitlines()[0]).read_text()


def test_a_device_that_does_not_start_ends_the_command(lab):
    lab.switch("sick")
    command = lab.run("tune", "demo", "--device", "cpu")
    assert command.returncode == 1 and "no worker can go on: the device has fallen off the bus" in command.output
    assert (
        lab.run("target", "--device", "cpu").output
        == "pretune: cannot use device cpu: the device has fallen off the bus\n"
    )


def test_with_a_url_the_plans_go_to_that_redis(fleet, lab, tmp_path, pretune_home):
    assert lab.run("tune", write_workload(tmp_path / "w", [gemm(8)]), "--device", "cpu").returncode == 0
    assert (fleet.plans.count("cpu"), fleet.jobs("cpu").counts().workers, saved(pretune_home)) == (1, 0, {})


def test_it_waits_for_a_redis_whose_socket_is_there_before_it_listens(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", wrap_program("redis-server", BIND_AND_PAUSE, tmp_path))
    with (tmp_path / "log").open("w") as log, private_redis(log) as url, connect(url) as client:
        assert client.ping()


def test_a_redis_that_leaves_only_its_socket_did_not_start(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", wrap_program("redis-server", BIND_AND_PAUSE + "sys.exit(1)", tmp_path))
    with (tmp_path / "log").open("w") as log, pytest.raises(PretuneError, match="did not start"), private_redis(log):
        pass


def test_a_missing_redis_server_names_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    with pytest.raises(PretuneError, match="apt-get install redis-server"):
        find_redis_server()
