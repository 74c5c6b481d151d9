import re
from xml.etree import ElementTree

import pytest

from benchmarks.cells import Case, markdown
from benchmarks.chart import svg
from benchmarks.saving import RESULTS, load
from benchmarks.tables import CHART, MARKED, TABLES, chart, pages, with_fresh_tables


def test_the_manual_has_the_saved_figures():
    stale = [page.name for page in pages() if with_fresh_tables(page.read_text()) != page.read_text()]
    assert not stale and CHART.read_text() == chart(), "run python -m benchmarks.tables"


def test_a_loss_points_left_and_a_gain_right():
    picture = ElementTree.fromstring(svg("a & b", ["ours", "theirs"], {"model": [0.5, 2.0]}))
    *_, loss, gain = picture.iterfind("{*}rect")
    assert [float(each.get("width")) for each in (loss, gain)] == pytest.approx([161, 321], abs=1)
    assert float(loss.get("x")) < float(gain.get("x"))
    assert [each.text for each in picture.iterfind("{*}text")] == ["a & b", "ours", "theirs", "model", "0.5", "2.0"]


def test_each_table_stands_once():
    assert sorted(marked[2] for page in pages() for marked in MARKED.finditer(page.read_text())) == sorted(TABLES)


def test_every_saved_run_names_its_commit():
    runs = [run for path in RESULTS.glob("*.json") for run in load(path.stem)]
    assert runs and not [run["case"] for run in runs if not re.fullmatch("[0-9a-f]{7,40}", run["commit"])]


def test_a_cell_gives_the_least_and_most_of_its_runs():
    case = Case([{"a": {"ms": 4116.4, "us": [1.234, 9]}, "n": 7}, {"a": {"ms": 99.04, "us": [1.2341, 8]}}])
    assert case.cells("a.ms", "a.us.0 / n", "a.us", "absent") == ["99.0 to 4,116", "1.23 / 7", "1.23 to 9", ""]


@pytest.mark.parametrize(("case", "message"), [("absent", "no run of absent"), ("swin", "lacks figures for Swin")])
def test_a_row_without_figures_is_refused(case, message):
    def demo(results):
        yield "case", "ms"
        yield "Swin", results("attention", case).cell("misspelt")

    with pytest.raises(LookupError, match=message):
        markdown(demo)
