import csv
import json

import pytest

from pretune.report.units import duration
from tests.support.records import H200, H200_UPGRADED
from tests.support.reports import HOSTILE
from tests.support.workloads import run


def test_totals_are_weighted_by_counts(home, workload):
    findings = json.loads(run("report", workload, "--target", H200, "--json").stdout)
    [totals] = findings["totals"]
    assert (totals["heuristic_us"], totals["best_us"]) == (111 * 20, 10 * 10 + 100 * 16 + 5)
    assert totals["saved_us"] == 515
    assert totals["geomean_speedup"] == pytest.approx((2 * 1.25 * 4) ** (1 / 3))
    assert totals["statuses"] == {"tuned": 3, "untuned": 1}
    square, thin, *_ = (row["results"][0]["roofline"] for row in findings["problems"])
    assert square == {"floor_us": 6.0, "bound": "memory", "fraction": 0.6}
    assert thin["floor_us"] == pytest.approx(2.004)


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
        "10",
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
    assert "515 µs saved per step" in run("report", workload, "--target", H200, cwd=tmp_path).stderr
    assert "<h1>515 µs saved per step</h1>" in (tmp_path / "report.html").read_text()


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


def test_durations():
    assert list(map(duration, (0, 0.5, 12.34, 515, 1234, 2.5e6))) == [
        "0 µs",
        "0.50 µs",
        "12.3 µs",
        "515 µs",
        "1.23 ms",
        "2.50 s",
    ]
