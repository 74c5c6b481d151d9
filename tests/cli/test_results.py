import json

from pretune.cli.results import print_json_lines, print_table
from pretune.report.tune_results import TuneResult
from pretune.workloads import Item
from tests.support.records import H200
from tests.support.reports import CASES


def results(per_step):
    return [TuneResult(Item(case.problem, name, 10, per_step), H200, case, False) for name, case in CASES.items()]


def test_the_table_is_of_what_is_served_against_the_baseline(capsys):
    print_table(results(per_step=1))
    printed = " ".join(capsys.readouterr().out.split())
    for words in (
        "slow heuristic 20.0 10.0 2.00x",
        "noise 20.0 20.0 1.00x",
        "wrong wrong: 20.0 25.0 0.80x",
        "old 1000.0 10.0 (100.00x heuristic)",
        "pool 20.0 5.0 4.00x 200 GB/s",
        "The 5 measured alone take 76.0 µs per step, against 100 µs without pretune",
        "PyTorch 2.11.0 for 4",
        "held back: held: cuDNN engine 0, 10.00x with --workspace-limit 851MiB",
    ):
        assert words in printed


def test_unknown_steps_are_not_spoken_of(capsys):
    print_table(results(per_step=None))
    printed = capsys.readouterr().out
    assert "760 µs over all counted calls" in printed and "step" not in printed


def test_json_keeps_the_best_plan_beside_the_served_one(capsys):
    print_json_lines(results(per_step=1))
    held = json.loads(capsys.readouterr().out.splitlines()[2])
    assert (held["best_us"], held["served_us"], held["baseline_us"], held["speedup"]) == (2, 16, 20, 1.25)
    assert held["plan_id"] == held["held_back"]["plan_id"] != held["served_plan_id"]
    assert (held["baseline"]["source"], held["baseline"]["version"]) == ("pytorch", "2.11.0")
