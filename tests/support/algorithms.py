"""Change what the cpu target can run."""


def replace_algorithms(monkeypatch, cpu, algorithms):
    """Of an op's `cpu` module, in place, since back ends that are open hold the table."""
    for name in reversed(list(cpu.ALGORITHMS)):  # so that they come back in their order
        monkeypatch.delitem(cpu.ALGORITHMS, name)
    for name, algorithm in algorithms.items():
        monkeypatch.setitem(cpu.ALGORITHMS, name, algorithm)
