import pytest

from pretune.backends.cuda.code_store import spare_cores


@pytest.mark.parametrize(
    ("limit", "helpers"), [("400000 100000\n", 3), ("50000 100000\n", 1), ("max 100000\n", 12), (None, 12)]
)
def test_a_cpu_limit_bounds_the_compile_helpers(limit, helpers, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(96))
    if limit:
        (tmp_path / "cpu.max").write_text(limit)
    assert spare_cores(tmp_path / "cpu.max") == helpers
