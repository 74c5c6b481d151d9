"""What the README and the docs show must run, and what they link to must be there."""

import re
import subprocess
import sys

import pytest

from pretune.cli.main import COMMANDS
from tests.support.manual import ROOT, blocks
from tests.support.programs import need_module
from tests.support.workloads import read

PAGES = [str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(("page", "sizes"), [("docs/problems.md", [2]), ("docs/workloads.md", [7 + 1, 35 * 2 + 6 * 2])])
def test_the_example_workloads_read(page, sizes):
    assert [len(read(text).items) for text in blocks(page, "json|csv")] == sizes


def test_the_tellers_example_prints_what_it_says(capsys):
    [example] = blocks("docs/problems.md", "python")
    exec(example, {})
    reasons, winner = capsys.readouterr().out.splitlines()
    assert f"# {reasons}" in example and winner == "None "


@pytest.mark.parametrize("code", [pytest.param(code, id=page) for page in PAGES for code in blocks(page, "python")])
def test_each_python_block_is_a_program_that_runs(code):
    if "import torch" in code:
        need_module("torch")
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_links_resolve():
    found = ((page, re.findall(r"\]\((?!https?:)([^)]+)\)", prose(ROOT / page))) for page in PAGES)
    links, broken = [(ROOT / page, link) for page, on_page in found for link in on_page], []
    for source, link in links:
        name, _, anchor = link.partition("#")
        path = source.parent / name if name else source
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(f"{source.name}: {link}")
    assert len(links) > len(PAGES) and not broken


def test_every_command_is_listed():
    table = (ROOT / "docs/commands.md").read_text().partition("A WORKLOAD")[0]
    assert set(re.findall(r"^\| `(\w+)", table, re.MULTILINE)) == set(COMMANDS)
