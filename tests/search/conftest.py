import time
from types import SimpleNamespace

import pytest

from pretune.search.measure import cpu_profiler


@pytest.fixture
def slowed(monkeypatch):
    """Gives an algorithm a handicap on the cpu target's clock, on which real time, and so noise, counts a hundredth."""
    clock = SimpleNamespace(added_s=0.0, perf_counter=lambda: time.perf_counter() / 100 + clock.added_s)
    monkeypatch.setattr(cpu_profiler, "time", clock)

    def slow(algorithm, seconds=0.005, where=lambda problem: True):
        def run(problem, *operands):
            clock.added_s += seconds * bool(where(problem))
            return algorithm(problem, *operands)

        return run

    return slow
