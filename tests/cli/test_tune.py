"""`pretune tune`, which needs no Redis."""

import json
import signal
from pathlib import Path

import pytest
from msgspec.structs import replace

from pretune.cache.home import edit_home, open_home
from pretune.schema.problem import workload_line
from pretune.schema.record import Tuned
from tests.support.faults.sitecustomize import CRASHES_SEARCH, HELD, RAISES, SEGFAULTS
from tests.support.fleet import descendants, running, write_workload
from tests.support.records import H200, gemm, tuned
from tests.support.redis_server import eventually

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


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
    arguments = "tune", write_workload(tmp_path / "w", [gemm(8)]), "--device", "cpu", "--json", "--effort"
    env = {"PATH": str(tmp_path), "PRETUNE_BROKER_URL": f"unix://{tmp_path}/absent.sock"}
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
    command.send_signal(how)
    assert (command.wait(60), len(family)) == (status, 1)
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


def test_a_crashing_candidate_is_barred_and_a_crashing_search_gets_three_tries(lab, tmp_path):
    workload = write_workload(tmp_path / "w", [gemm(SEGFAULTS), gemm(CRASHES_SEARCH)])
    barred, crashed = rows(lab.run("tune", workload, "--device", "cpu", "--effort", "quick", "--json"))
    assert (barred["rejected"]["crashed"], crashed["reason"], len(lab.searches(CRASHES_SEARCH))) == (1, "crashed", 3)


def test_a_fleet_keeps_a_failure_until_it_is_retried(fleet, lab, tmp_path):
    arguments = "tune", write_workload(tmp_path / "w", [gemm(RAISES)]), "--device", "cpu", "--json"
    for more, searches in (([], 1), ([], 1), (["--retry-failed"], 2)):
        [row] = rows(lab.run(*arguments, *more))
        assert (row["reason"], len(lab.searches(RAISES))) == ("error", searches)
        assert fleet.jobs("cpu").counts().failed == {"error": 1}


def test_another_targets_problems_keep_their_calls_and_effort_and_force_tunes_them_again(lab, cli, pretune_home):
    with edit_home(pretune_home) as plans:
        for m, calls, effort in ((1, 3, "quick"), (2, 500, "exhaustive")):
            plans.publish(Tuned(replace(tuned(gemm(m), H200, effort=effort).record, calls=calls)))
    listed = map(json.loads, cli("problems", "--from-target", H200).out.splitlines())
    assert [(line["m"], line["count"]) for line in listed] == [(2, 500), (1, 3)]
    arguments = "tune", "--from-target", H200, "--device", "cpu", "--json"
    for more in ([], ["--force", "--effort", "quick"]):
        assert [row["state"] for row in rows(lab.run(*arguments, *more))] == ["tuned", "tuned"]
        kept = {m: (record.calls, record.evidence.effort) for m, record in saved(pretune_home).items()}
        assert kept == {1: (3, "quick"), 2: (500, "exhaustive")}
    assert [m for m, _ in lab.searches()].count(2) == 2


def test_a_fleet_moves_to_a_new_target_with_a_worker_that_ends(fleet, lab, cli, tmp_path):
    for m, calls, effort in ((1, 3, "quick"), (2, 500, "exhaustive")):
        fleet.plans.publish(Tuned(replace(tuned(gemm(m), H200, effort=effort).record, calls=calls)))
    (tmp_path / "w").write_bytes(workload_line(gemm(1), 7))
    for source, calls in ((["--from-target", H200], 3), ([tmp_path / "w", "--force", "--effort", "quick"], 7)):
        assert cli("submit", *source, "--target", "cpu").status == 0
        assert lab.run("worker", "--device", "cpu", "--until-empty").returncode == 0
        kept = {record.problem.m: (record.calls, record.evidence.effort) for record in fleet.plans.records("cpu")}
        assert kept == {1: (calls, "quick"), 2: (500, "exhaustive")}
    assert fleet.jobs("cpu").counts().workers == 0
