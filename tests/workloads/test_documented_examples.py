import re
from pathlib import Path

import pytest

from tests.support.workloads import read

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, languages):
    return re.findall(rf"```(?:{languages})\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(("page", "sizes"), [("problems.md", [2]), ("workloads.md", [7 + 1, 35 * 2 + 6 * 2])])
def test_the_example_workloads_read(page, sizes):
    assert [len(read(text).items) for text in blocks(page, "json|csv")] == sizes


def test_the_tellers_example_prints_what_it_says(capsys):
    [example] = blocks("problems.md", "python")
    exec(example, {})
    reasons, winner = capsys.readouterr().out.splitlines()
    assert f"# {reasons}" in example and winner == "None "
