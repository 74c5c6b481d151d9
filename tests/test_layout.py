"""What import-linter cannot hold of the source's layout."""

from pathlib import Path

from pretune.schema.aten import ATEN
from tests.support.manual import ROOT
from tests.support.programs import need_module


def test_the_runtime_serves_every_operator_that_a_trace_queues():
    need_module("torch")
    from pretune.torch.operators import ADAPTERS

    assert {name for name, adapter in ADAPTERS.items() if not adapter.stands_for} == ATEN.keys()


def test_the_tests_mirror_the_sources_folders():
    source = {path.parent.relative_to(ROOT / "pretune") for path in ROOT.glob("pretune/**/*.py")}
    tested = {path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/**/test_*.py")}
    assert tested - source == {Path("benchmarks"), Path("deploy"), Path("examples")}
    assert {folder for folder in source if len(folder.parts) == 1} - tested == set()
