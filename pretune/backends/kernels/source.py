"""Join a CUDA kernel's templates with the definitions of one problem, or of a range.

In a template, ${a|b} stands for a where sizes are constants, and for b where they are arguments. ${b} is ${|b}.
Ranges, and records of format 1, find their machine code by a digest of the joined text, so every byte of it counts.
"""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from pretune.backends.kernels.sizes import CONSTANTS, Fields, SizeArguments
from pretune.backends.program import THREADS, Argument, Kernel
from pretune.schema.tensor import ceil_div

_SHARED = ("epilogue", "wgmma")


class SizedSource(NamedTuple):
    """A kernel whose sizes are constants for one problem, and arguments for a range."""

    package: str
    templates: str
    definitions: Mapping[str, Any]  # a value that holds sizes is a function of the `Sizes` that spells them
    varying: str  # the definitions that a range takes as arguments, in the arguments' order
    largest: int

    def kernel(self, name: str, arguments: tuple[Argument, ...], blocks: int, threads: int = THREADS) -> Kernel:
        text = assemble(self.package, self.templates, self.definitions, largest=self.largest)
        return Kernel(text, name, arguments, blocks, threads, range_form=self._range_form)

    def _range_form(self, kernel: Kernel) -> Kernel:
        sizes, definitions = SizeArguments(), dict(self.definitions)
        for name in self.varying.split():
            value = definitions[name]
            definitions[name] = value(sizes) if callable(value) else sizes.signed(value)
            if isinstance(value, Fields):
                definitions[f"{name}_FIXED"] = Fields([0] * len(value.sizes), value.constants)
        text = assemble(self.package, self.templates, definitions, largest=self.largest, for_range=True)
        arguments = sizes.argument(), *kernel.arguments
        return kernel._replace(source=sizes.declarations() + text, arguments=arguments, range_form=None)


def assemble(
    package: str, templates: str, definitions: Mapping[str, object], *, largest: int, for_range: bool = False
) -> str:
    """Templates are that package's, or the shared ones here. `largest` is the greatest index or offset that can arise:
    32-bit arithmetic is much cheaper where it will do."""
    index = "int" if largest < 2**31 - 2**20 else "long long"
    lines = (f"#define {name} {_constant(value)}" for name, value in definitions.items())
    parts = (_read(__package__ if name in _SHARED else package, name, for_range) for name in templates.split())
    return "\n".join((f"#define INDEX {index}", *lines, _read(__package__, "prelude", for_range), *parts))


def widest(limit: int, *multiples: int) -> int:
    """The largest power of two up to `limit` that divides them all."""
    bits = max(1, limit)
    for multiple in multiples:
        bits |= abs(multiple)
    return bits & -bits


def blocks_for(threads: int) -> int:
    return ceil_div(threads, THREADS)


def _constant(value: object) -> object:
    return value(CONSTANTS) if callable(value) else int(value) if isinstance(value, bool) else value


@cache
def _read(package: str, name: str, for_range: bool) -> str:
    text, *pieces = files(package).joinpath(f"{name}.cu").read_text().split("${")
    for piece in pieces:
        choice, _, rest = piece.partition("}")
        exact, _, ranged = choice.rpartition("|")
        text += (ranged if for_range else exact) + rest
    return text.replace("(const Sizes& ", " (const Sizes& ")  # as in the text whose digest stored ranges hold
