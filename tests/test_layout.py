"""What import-linter cannot hold of the source's layout."""

import ast
from collections import Counter
from pathlib import Path

import pretune
from pretune.schema.aten import ATEN
from tests.support.manual import ROOT
from tests.support.programs import need_module


def test_no_class_name_stands_twice():
    trees = (ast.parse(path.read_text()) for path in Path(pretune.__file__).parent.rglob("*.py"))
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_the_runtime_serves_every_operator_that_a_trace_queues():
    need_module("torch")
    from pretune.torch.operators import ADAPTERS

    assert ADAPTERS.keys() == ATEN.keys()


def test_the_tests_mirror_the_sources_folders():
    source = {path.parent.relative_to(ROOT / "pretune") for path in ROOT.glob("pretune/**/*.py")}
    tested = {path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/**/test_*.py")}
    assert tested - source == {Path("deploy"), Path("examples")}
    assert {folder for folder in source if len(folder.parts) == 1} - tested == set()
