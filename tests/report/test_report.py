import csv
import json

import pytest

from pretune.jobs.job import Spec
from pretune.jobs.pools import join_pool
from pretune.jobs.store import JobStore
from pretune.report.units import duration, share
from tests.support.records import H200, H200_UPGRADED
from tests.support.redis_server import RedisServer
from tests.support.reports import CASES, HOSTILE, UNTUNED, fill_cache, publish_cases, write_entries
from tests.support.workloads import run


def test_totals_are_weighted_by_calls_per_step(home, workload):
    findings = json.loads(run("report", workload, "--target", H200, "--json").stdout)
    [totals] = findings["totals"]
    assert (totals["heuristic_us"], totals["best_us"]) == (111 * 20, 10 * 10 + 100 * 16 + 5)
    assert totals["saved_us"] == 515
    assert totals["geomean_speedup"] == pytest.approx((2 * 1.25 * 4) ** (1 / 3))
    assert totals["statuses"] == {"tuned": 3, "untuned": 1}
    square, thin, *_ = (row["results"][0]["roofline"] for row in findings["problems"])
    assert square == {"floor_us": 6.0, "bound": "memory", "fraction": 0.6}
    assert thin["floor_us"] == pytest.approx(2.004)


def test_gains_are_those_of_what_is_served_against_the_baseline(cli, tmp_path):
    findings = json.loads(cli("report", publish_cases(tmp_path / "w"), "--json").out)
    results = {row["name"]: row["results"][0] for row in findings["problems"]}
    speedups = {"slow heuristic": 2, "noise": 1, "held": 1.25, "wrong": 0.8, "old": 100, "pool": 4}
    assert {name: result["speedup"] for name, result in results.items()} == speedups
    assert [name for name, result in results.items() if result["served_plan_id"] is None] == ["noise"]
    assert (results["held"]["best_us"], results["held"]["served_us"]) == (2, 16)
    [totals] = findings["totals"]
    assert (totals["measured"]["saved_us"], totals["saved_us"]) == (10 + 0 + 4 - 5 + 15, 24 + 990)
    assert totals["baselines"] == {"PyTorch 2.11.0": 4, "the library's first choice": 1, "the heuristic only": 1}
    assert totals["held_back"] == {"problems": 1, "saved_us": 14, "option": "--workspace-limit 851MiB"}
    assert totals["wrong_baselines"] == 1


def test_csv_names_the_baseline_and_what_is_held_back(cli, tmp_path):
    lines = cli("report", publish_cases(tmp_path / "w"), "--format", "csv").out.splitlines()
    rows = {row["name"]: row for row in csv.DictReader(lines)}
    assert [row["baseline"] for row in rows.values()] == [*["pytorch"] * 3, "library", "heuristic", "pytorch"]
    assert [name for name in CASES if rows[name]["baseline_wrong"] == "True"] == ["wrong"]
    held = [rows["held"][name] for name in ("saved_us", "saved_us_per_step", "held_back_us", "held_back_limit")]
    assert held == ["40.0", "4.0", "2.0", "851MiB"]
    assert (rows["pool"]["rate"], rows["pool"]["rate_unit"], rows["noise"]["served_plan"]) == ("200.0", "GB/s", "")


def test_with_unknown_steps_the_counts_weigh_and_nothing_is_per_step(home, cli, tmp_path):
    arguments = "report", write_entries(tmp_path / "w", steps_known=False), "--target", H200
    findings = json.loads(cli(*arguments, "--json").out)
    assert (findings["totals"][0]["per_step"], findings["totals"][0]["saved_us"]) == (False, 5150)
    square, *_ = csv.DictReader(cli(*arguments, "--format", "csv").out.splitlines())
    assert (square["saved_us"], square["saved_us_per_step"]) == ("1000.0", "")


def test_jobs_and_pools_are_read_from_the_brokers_redis(redis_url, workload, cli, monkeypatch, tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("broker")) as broker, broker.client() as client:
        monkeypatch.setenv("PRETUNE_URL", redis_url)
        monkeypatch.setenv("PRETUNE_BROKER_URL", broker.url)
        fill_cache()
        JobStore(client, H200).enqueue([Spec(UNTUNED)], "standard", "normal")
        join_pool(client, "old", H200, replace=True)
        join_pool(client, "new", H200_UPGRADED, replace=True)
        old, new = json.loads(cli("report", workload, "--pool", "old", "--pool", "new", "--json").out)["totals"]
        explained = json.loads(cli("explain", workload, "--pool", "old", "--json").out.splitlines()[-1])
    assert (old["target"], old["statuses"], new["target"]) == (H200, {"tuned": 3, "queued": 1}, H200_UPGRADED)
    assert (explained["target"], explained["status"]) == (H200, "queued")


def test_two_targets_are_compared_on_what_both_have_tuned(home, workload):
    findings = json.loads(run("report", workload, "--target", H200, "--target", H200_UPGRADED, "--json").stdout)
    assert findings["comparison"] == {
        "differences": ["cuDNN 9.20.0, not 9.19.0"],
        **{"common": 2, "first_us": 1700, "second_us": pytest.approx(1760)},
        **{"slower": 1, "faster": 0, "missing": 1, "noise": 0.03},
    }


def test_with_no_workload_it_holds_every_record_and_failure(fleet):
    findings = json.loads(run("report", "--target", H200, "--json").stdout)
    assert findings["totals"][0]["statuses"] == {"tuned": 3, "failed": 1}
    assert findings["totals"][0]["saved_us"] == 10 + 4 + 15


def test_csv_has_a_row_for_each_problem_and_no_formula(fleet, workload, tmp_path):
    run("report", workload, "--target", H200, "-o", tmp_path / "out.CSV")
    square, thin, _, failed = csv.DictReader((tmp_path / "out.CSV").read_text().splitlines())
    assert [square[name] for name in ("count", "speedup", "saved_us_per_step", "tflops")] == [
        "100",
        "2.0",
        "100.0",
        "200.0",
    ]
    assert thin["name"] == "'" + HOSTILE
    assert (failed["status"], failed["detail"], failed["best_us"]) == (
        "failed",
        "untunable: it needs <b>90</b> GiB",
        "",
    )


def test_the_default_is_a_page_in_the_working_folder(home, workload, tmp_path):
    assert run("report", workload, "--target", H200, cwd=tmp_path).stderr.startswith("3 of 4 problems tuned.")
    assert "<h1>3 of 4 problems tuned</h1>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", H200, "-o", "out.pdf"], "cannot tell the format"),
        (["--target", H200, "--format", "pdf"], "html, csv or json"),
        (["--target", H200, "-o", "missing/out.html"], "cannot write"),
        (["--target", H200, "--json", "-o", "workload.jsonl"], "is an input"),
        (["--target", "cpu"], "nothing for target cpu"),
        (["--target", H200, "--target", H200_UPGRADED, "--target", "cpu"], "two targets at most"),
    ],
)
def test_bad_options_write_nothing(home, workload, tmp_path, arguments, message):
    before = workload.read_bytes()
    assert message in run("report", workload, *arguments, cwd=tmp_path, status=2).stderr
    assert list(tmp_path.iterdir()) == [workload] and workload.read_bytes() == before


def test_a_share_is_never_rounded_to_none_or_all():
    assert [share(part, 1000) for part in (0, 1, 500, 999, 1000)] == ["0%", "under 1%", "50%", "over 99%", "100%"]


def test_durations():
    assert list(map(duration, (0, 0.5, 12.34, 515, 1234, 2.5e6))) == [
        "0 µs",
        "0.50 µs",
        "12.3 µs",
        "515 µs",
        "1.23 ms",
        "2.50 s",
    ]
