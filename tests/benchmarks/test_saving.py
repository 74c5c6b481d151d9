import shutil
import subprocess
import sys

import pytest

from benchmarks.saving import RESULTS, load, save


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHMARK_RESULTS", str(tmp_path / "out"))
    monkeypatch.setenv("BENCHMARK_COMMIT", "1111111")
    return tmp_path / "out"


def test_a_repeat_is_kept_and_a_run_on_another_commit_or_gpu_replaces_only_its_own_case(folder, monkeypatch):
    def saved(case, ms, gpu):
        save("demo", case, {"ms": ms, "each": [{"us": [1.5, 2]}] * 20}, gpu)
        return [run["figures"]["ms"] for run in load("demo", folder)]

    assert [saved("a", 1, "h200"), saved("b", 2, "h200"), saved("a", 3, "h200")] == [[1], [1, 2], [1, 2, 3]]
    assert saved("a", 4, "h100") == [2, 4]
    monkeypatch.setenv("BENCHMARK_COMMIT", "2222222")
    assert saved("b", 5, "h200") == [4, 5]


def test_a_tree_without_git_saves_its_run_beside_those_that_it_has(folder, tmp_path, monkeypatch):
    shutil.copy(RESULTS.with_name("saving.py"), tmp_path)
    (tmp_path / "results").mkdir()
    (tmp_path / "results/demo.json").write_text('[{"case": "kept"}]')
    (tmp_path / "demo.py").write_text("import saving; saving.save('demo', 'new', {'ms': 1}, 'h200')")
    monkeypatch.delenv("BENCHMARK_COMMIT")
    done = subprocess.run([sys.executable, "-m", "demo", "a b"], cwd=tmp_path, capture_output=True, text=True)
    assert "BENCHMARK_COMMIT" in done.stderr
    kept, new = load("demo", folder)
    assert kept == {"case": "kept"} and load("demo", tmp_path / "results") == [kept]
    assert (new["gpu"], new["commit"], new["command"]) == ("h200", "unknown", "python -m demo 'a b'")
