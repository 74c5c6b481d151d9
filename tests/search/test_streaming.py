"""A few tokens' weights are timed as a model meets them: from memory, and never twice in a row."""

import ctypes

import pytest
from msgspec.structs import replace

from pretune.backends.interface import Executable
from pretune.schema.gemm import Gemm
from pretune.search.measure.arena import Arena
from tests.support import arrays
from tests.support.tuning import profiler_on, search

DECODE = Gemm(dtype="bf16", m=3, n=1024, k=512, trans_b=True)


class Watcher(Executable):
    def __init__(self):
        self.pointers = []

    def launch(self, pointers, workspace, stream):
        self.pointers.append(tuple(pointers))


@pytest.mark.parametrize(
    ("problem", "copies"), [(DECODE, 6), (replace(DECODE, m=65), 1), (replace(DECODE, n=64), 1)], ids=str
)
def test_timed_launches_take_turns_among_copies_of_the_weights(problem, copies, monkeypatch):
    profiler, watcher = profiler_on("cpu"), Watcher()
    monkeypatch.setattr(profiler, "cache_bytes", 2 << 20)
    with Arena(profiler, problem) as arena:
        for _ in range(12):
            arena.timed_launcher(watcher)()
        tokens, weights, results = map(set, zip(*watcher.pointers, strict=True))
        assert (len(tokens), len(weights), len(results)) == (1, copies, 1)
        assert len({ctypes.string_at(each, problem.sources[1].nbytes) for each in (*weights, arena.pointers["b"])}) == 1


@pytest.mark.parametrize("device", arrays.DEVICES)
def test_pytorch_is_timed_on_the_same_copies(device, monkeypatch):
    torch, profiler, weights = pytest.importorskip("torch"), profiler_on(device), set()
    monkeypatch.setattr(profiler, "cache_bytes", 2 << 20)
    monkeypatch.setattr(profiler, "pytorch", torch.__version__)
    monkeypatch.setattr(torch, "mm", lambda a, b, mm=torch.mm, **out: weights.add(b.data_ptr()) or mm(a, b, **out))
    baseline = search(device, DECODE).record.baseline
    assert (baseline.source, baseline.wrong, baseline.flushed_us) == ("pytorch", False, baseline.time_us)
    assert 4 + 1 <= len(weights) <= 6 + 1  # four launches in a row screen it, and it is checked on the arena's own
