import json

import pytest

from pretune.schema.plan import plan_id
from pretune.schema.problem import problem_fields
from tests.support.records import H200
from tests.support.reports import CASES, FUSED, HOSTILE, UNFUSED, publish_cases, write_entries
from tests.support.workloads import run


def test_it_tells_plans_rejections_routes_and_roofline_in_words(fleet, workload):
    _, square, thin, fused, failed = run("explain", workload, "--target", H200).stdout.split("\n\n")
    assert "10.0 µs, 2.00x against PyTorch 2.11.0 (20.0 µs), 200 TFLOP/s" in square
    assert "at 60%: the floor is 6.00 µs, bound by memory" in square
    assert "cuBLASLt algorithm 66 (tile 20" in square and "rejected: 1 slow" in square and "fusion" not in square
    assert thin.startswith(HOSTILE) and "k=1000, 100 calls per step" in thin
    assert f"1. {plan_id(UNFUSED)}  unfuse around cuDNN engine 5" in fused
    assert "CUTLASS: no (needs compute capability" in fused and "won: epilogue kernel" in fused
    assert "untunable: it needs <b>90</b> GiB" in failed


@pytest.mark.slow
def test_ban_takes_the_ids_that_it_prints(home):
    line = json.dumps(problem_fields(FUSED))

    def explained():
        return json.loads(run("explain", "-", "--target", H200, "--json", stdin=line).stdout)

    before = explained()
    assert (before["hit"], before["best_us"], before["fusion"]["winner"]) == (True, 5.0, "epilogue_kernel")
    run("ban", "--plan", before["plans"][0]["id"], "--target", H200)
    assert explained()["fusion"]["winner"] == "cudnn"


def test_the_teller_answers_for_a_target_that_nobody_has_tuned():
    target = "a100-sm80x108-cu12-cudnn9.19.0-lt12.9.0"
    lines = [json.loads(line) for line in run("explain", "demo", "--target", target, "--json").stdout.splitlines()]
    assert [line["hit"] for line in lines] == [False] * 8
    [fused] = (line["fusion"] for line in lines if line["name"] == "fused 3x3")
    assert fused["cutlass"]["admits"] and fused["winner"] is None


def test_it_tells_what_is_served_against_which_baseline(cli, tmp_path):
    told = dict(zip(CASES, cli("explain", publish_cases(tmp_path / "w")).out.split("\n\n")[1:], strict=True))
    assert "10.0 µs, 2.00x against PyTorch 2.11.0" in told["slow heuristic"]
    assert "20.0 µs, 1.00x: the baseline runs" in told["noise"]
    assert "16.0 µs, 1.25x" in told["held"] and "with `--workspace-limit 851MiB`: 2.00 µs, 10.00x" in told["held"]
    assert "0.80x against the library's first choice" in told["wrong"] and "proved wrong" in told["wrong"]
    assert "against the heuristic only" in told["old"] and "`pretune tune` completes" in told["old"]
    assert "200 GB/s" in told["pool"] and "TFLOP" not in told["pool"]


def test_unknown_steps_are_not_spoken_of(home, cli, tmp_path):
    told = cli("explain", write_entries(tmp_path / "w", steps_known=False), "--target", H200).out
    assert "k=1000, 100 calls\n" in told and "step" not in told
