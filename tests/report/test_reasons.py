import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from pretune.cli.options import parse_size
from pretune.report.reasons import rejections
from pretune.report.results import result_of
from pretune.report.rows import rows_of
from pretune.report.totals import totals_of
from pretune.schema.conv import Conv
from pretune.schema.record import Policy
from pretune.schema.serving import serving
from pretune.workloads import Item
from tests.support.records import BASELINE, H200, gemm
from tests.support.reports import CASES, record_of

GIB = 1 << 30


@pytest.mark.parametrize(
    ("plans", "baseline", "words"),
    [
        ([(10.0,), (11.0,)], {}, "no faster than the served plan"),
        ([(21.0,)], {}, "no faster than the baseline"),
        ([(19.9,)], {}, "leads the baseline by 0.10 µs, and up to 0.40 µs counts as noise"),
        ([(19.0,)], {"noise_us": 1.0}, "up to 2.00 µs counts as noise"),
        ([(10.0, 0, 30.0)], {}, "slower than the baseline with L2 flushed"),
        ([(10.0,), (9.0, 0, 15.0)], {}, "slower than the served plan with L2 flushed"),
        ([(10.0,), (9.0,)], {}, "did not steadily beat"),
        ([(2.0, 2 * GIB), (3.0, GIB)], {}, "not served: it needs more than 256 MiB"),
        ([(2.0, GIB)], {}, "`--workspace-limit 1024MiB` frees it"),
        ([(2.0, GIB, 30.0)], {}, "not served: it needs more"),
        ([(2.0, GIB)], {"memory_bytes": GIB}, "^served$"),
        ([(20.0,)], {"compiled": True}, "saves a compilation"),
        ([(25.0,)], {"wrong": True}, "served, as the baseline is wrong"),
    ],
)
def test_the_last_plans_verdict(plans, baseline, words):
    result = result_of(gemm(), record_of(gemm(), *plans, baseline=replace(BASELINE, **baseline)), None)
    assert re.search(words, result.plans[-1].verdict)
    assert bool(result.held_back) == any(plan.verdict.startswith("held back") for plan in result.plans)


def test_a_record_with_no_baseline_claims_nothing_over_a_library_plan_that_pytorch_may_well_run():
    result = result_of(gemm(), record_of(gemm(), (3.0, GIB), (900.0,), baseline=None, heuristic_us=979.0), None)
    assert (result.speedup, result.served, result.held_back) == (1, None, None)
    assert "a library plan with more workspace stands in" in result.baseline_detail
    assert {plan.verdict for plan in result.plans} == {"not served: no faster than the baseline"}


def test_the_limit_that_is_named_frees_a_plan_and_bars_none_that_was_served():
    records = [CASES["held"], record_of(gemm(9), (2.0, GIB + 1), baseline=replace(BASELINE, memory_bytes=2 * GIB))]
    rows = rows_of([Item(record.problem) for record in records])
    for row, record in zip(rows, records, strict=True):
        row.results.append(result_of(record.problem, record, None))
    policy = Policy(parse_size(totals_of(H200, None, rows).held_back.option.split()[1]))
    assert [serving(record, policy).time_us for record in records] == [2.0, 2.0]


def test_every_rejection_in_the_manual_has_words():
    manual = (Path(__file__).parents[2] / "docs/search.md").read_text()
    table = manual.partition("| reason |")[2].partition("\n\n")[0]
    reasons = [reason for line in table.splitlines()[2:] for reason in re.findall(r"`(\w+)`", line.split("|")[1])]
    assert len(reasons) > 10 and [reason for reason in reasons if rejections({reason: 1}) == f"1 {reason}"] == []
    assert rejections({"novel": 1, "wrong": 2}) == "2 gave wrong values, 1 novel"


def test_labels_differ_even_where_the_same_words_describe_two_problems():
    shapes = (2, 4, 3, 3), (8, 4, 3, 3)
    swapped = [Conv(dtype="f16", input=first, weight=second) for first, second in (shapes, shapes[::-1])]
    items = [Item(gemm(1), "alone"), Item(gemm(2), "pair"), Item(gemm(3), "pair"), Item(gemm(4))]
    *labels, one, other = (row.label for row in rows_of(items + [Item(conv, "swap") for conv in swapped]))
    assert labels == ["alone", "pair: m=2", "pair: m=3", "gemm f32 m=4 n=16 k=32"]
    assert "2x4x3x3 * 8x4x3x3" in one and "8x4x3x3 * 2x4x3x3" in other
