"""Join a kernel's templates with the constants of one problem."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

from pretune.backends.program import THREADS
from pretune.backends.steps import Index
from pretune.schema.tensor import ceil_div

_SHARED = ("epilogue", "wgmma")


def assemble(package: str, templates: str, definitions: Mapping[str, object], *, largest: int) -> str:
    """Templates are that package's, or the shared ones here. `largest` is the greatest index or offset that can arise:
    32-bit arithmetic is much cheaper where it will do."""
    index = "int" if largest < 2**31 - 2**20 else "long long"
    lines = (
        f"#define {name} {int(value) if isinstance(value, bool) else value}" for name, value in definitions.items()
    )
    parts = (_read(__package__ if name in _SHARED else package, name) for name in templates.split())
    return "\n".join((f"#define INDEX {index}", *lines, _read(__package__, "prelude"), *parts))


def counting(extents: Sequence[int], flat: str, first: int = 0) -> str:
    """Statements that split a row-major position into the counters i<first>, i<first + 1>, ..."""
    inner = [
        f"const offset_t i{first + loop} = {flat} % {extents[loop]}u; {flat} /= {extents[loop]}u;"
        for loop in range(len(extents) - 1, 0, -1)
    ]
    return " ".join([*inner, f"const offset_t i{first} = {flat};"]) if extents else ""


def linear(index: Index) -> str:
    terms = [f"i{loop} * {weight}" for loop, weight in enumerate(index.weights) if weight]
    return f"({' + '.join([*terms, str(index.shift)])})"


def inside(bounds: Sequence[tuple[Index, int]]) -> str:
    """An expression that is true where each index is in [0, limit)."""
    tests = [f"(position_t){linear(index)} < {limit * index.divisor}u" for index, limit in bounds]
    tests += [f"{linear(index)} % {index.divisor} == 0" for index, _ in bounds if index.divisor > 1]
    return f"({' && '.join(tests) or 'true'})"


def widest(limit: int, *multiples: int) -> int:
    """The largest power of two up to `limit` that divides them all."""
    bits = max(1, limit)
    for multiple in multiples:
        bits |= abs(multiple)
    return bits & -bits


def blocks_for(threads: int) -> int:
    return ceil_div(threads, THREADS)


@cache
def _read(package: str, name: str) -> str:
    return files(package).joinpath(f"{name}.cu").read_text()
