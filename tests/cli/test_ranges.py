"""What the commands make of ranges."""

import csv
import json

import pytest
from msgspec.structs import replace

from pretune import Runtime
from pretune.schema.plan import NumpyPlan, plan_id
from pretune.schema.problem import problem_fields, problem_key
from pretune.schema.record import Timing
from tests.support.fleet import write_workload
from tests.support.keys import make_keys
from tests.support.ranges import made_up, resampled, span
from tests.support.records import gemm, tuned
from tests.support.tuning import keep

RANGES = made_up((2, 99, "split_k", "transposed"), (100, 199))
WHOLE = RANGES.record.problem
SPLIT = plan_id(NumpyPlan("split_k"))


def rows(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


@pytest.fixture
def workload(tmp_path):
    keep(RANGES, tuned(gemm(50)))
    return lambda *problems: write_workload(tmp_path / "workload", problems)


def test_lookup_finds_a_size_in_its_range_and_says_what_a_span_lacks(cli, workload):
    path = workload(gemm(7), gemm(150), gemm(50), gemm(200), WHOLE)
    found = rows(cli("lookup", path, "--json").out)
    assert [(row["hit"], row["speedup"], [each["sizes"] for each in row["ranges"]]) for row in found] == [
        (True, 2.0, ["m=2~99"]),
        (True, 1.0, ["m=100~199"]),
        (True, 2.0, []),
        (False, None, []),
        (True, pytest.approx(198 / 149), ["m=2~99", "m=100~199"]),
    ]
    assert "4 of 5 tuned" in cli("lookup", path).out
    wider = cli("lookup", workload(span(gemm(), 2, 300)), "--min-coverage", "1")
    assert wider.status == 1 and "101 of its 299 sizes" in " ".join(wider.out.split())


def test_explain_and_the_sheet_list_the_ranges(cli, workload, tmp_path):
    explained = cli("explain", workload(WHOLE, gemm(150))).out
    assert f"m=2~99: 2.00x by {SPLIT}" in explained and "served for m=2~99" in explained
    assert explained.count("m=100~199: the baseline runs") == 2 and f"family     {problem_key(WHOLE)}" in explained
    cli("report", workload(WHOLE, gemm(150)), "-o", tmp_path / "report.csv")
    sheet = csv.DictReader((tmp_path / "report.csv").read_text("utf-8-sig").splitlines())
    assert [(row["status"], row["ranges"]) for row in sheet] == [
        ("tuned", "m=2~99: NumPy split_k; m=100~199: the baseline"),
        ("tuned", "m=100~199: the baseline"),
    ]


def test_a_range_that_is_served_in_part_is_named_by_its_plan(cli, tmp_path):
    def mostly_heavy(samples):
        small, large = samples
        heavy = replace(large, timings={SPLIT: Timing(10.0, 11.0, 1 << 30)})
        return small, replace(heavy, sizes=(1, 50, 1)), heavy

    keep(family := resampled(made_up((2, 99, "split_k")), mostly_heavy))
    explained = " ".join(cli("explain", write_workload(tmp_path / "workload", [family.record.problem])).out.split())
    assert f"m=2~99: 1.20x by {SPLIT} NumPy split_k (the baseline at 2 of 3 sizes), timed at 3 sizes" in explained


def test_a_familys_tuning_time_counts_once(cli, workload):
    findings = json.loads(cli("report", workload(gemm(7), gemm(8), gemm(9)), "--json").out)
    assert findings["totals"][0]["tuning_s"] == 0.5


def test_a_ban_for_one_size_is_its_familys(cli, workload):
    assert json.loads(cli("ban", workload(gemm(7)), "--plan", SPLIT, "--json").out)["keys"] == [problem_key(WHOLE)]
    assert Runtime(device="cpu").plan(gemm(8)).plan == NumpyPlan("transposed")


def test_exporting_one_size_ships_its_family_signed(cli, workload, tmp_path, monkeypatch):
    keys = make_keys(tmp_path, "fleet")
    monkeypatch.setenv("PRETUNE_SIGNING_KEY_FILE", str(keys.private))
    assert "1 passed; 1 signed" in cli("verify", workload(gemm(7)), "--device", "cpu", "--sign").out
    assert "Wrote 1 records" in cli("export", workload(gemm(7)), "-o", tmp_path / "plans", "--min-coverage", "1").out
    monkeypatch.setenv("PRETUNE_SNAPSHOT", str(tmp_path / "plans"))
    monkeypatch.setenv("PRETUNE_TRUSTED_KEYS_FILE", str(keys.public))
    assert Runtime(device="cpu").plan(gemm(98)).plan == NumpyPlan("split_k")


def test_tune_takes_a_recordings_range_and_a_wider_one_adds_to_it(lab, tmp_path):
    path = tmp_path / "recording"
    path.write_text(
        "".join(json.dumps(problem_fields(gemm(m)) | {"count": 2, "processes": 1}) + "\n" for m in (20, 31, 40))
    )
    [row] = rows(lab.run("tune", path, "--device", "cpu", "--effort", "quick", "--json").output)
    assert (row["problem"]["m"], row["state"], row["count"]) == ({"between": [16, 50]}, "tuned", 6)
    wider = lab.run("tune", write_workload(path, [span(gemm(), 60, 70)]), "--device", "cpu", "--effort", "quick")
    assert wider.returncode == 0 and "m=60~70" in wider.output and "1 tuned" in wider.output
    rt = Runtime(device="cpu")
    assert [rt.plan(gemm(m)).source for m in (17, 55, 66)] == ["cache", "heuristic", "cache"]
