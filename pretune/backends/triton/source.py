"""A launch of a Triton kernel, described without Triton. A family's kernels are in its folder's `kernel.py`."""

import ast
import hashlib
import struct
from collections.abc import Mapping
from ctypes import c_int32
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import msgspec

from pretune.backends.kernels.sizes import division
from pretune.backends.kernels.source import widest
from pretune.backends.program import Argument, Kernel, Pointer, Scalar
from pretune.schema.dtypes import itemsize
from pretune.schema.problem import Problem

_TYPES = {"f16": "fp16", "f32": "fp32", "f64": "fp64", "e4m3": "u8", "e5m2": "u8"}  # where Triton's name differs
_HIDDEN = (Scalar(bytes(8)),) * 2  # Triton's pointers to scratch, which these kernels do not use
_MOST_IN_32_BITS = 2**31 - 2**26  # with room for a tile to hang over


class TritonSource(msgspec.Struct, frozen=True):
    """All that the machine code depends on. As JSON, it stands where a CUDA kernel has its text.

    The parts of a tuple go by their paths, such as "extents.0.2".
    """

    package: str
    function: str
    revision: str  # a digest of the Python source
    warps: int
    parameters: dict[str, tuple[str, int]]  # each one's type, and what it is a multiple of
    constants: dict[str, Any]


class Buffer(NamedTuple):
    pointer: Pointer
    dtype: str
    alignment: int = 16


class Multiple(NamedTuple):
    """A size that the compiler may take to be a multiple of something, and so load whole vectors."""

    value: int
    of: int


class Constant(NamedTuple):
    """A size that is compiled in."""

    value: Any


def is_triton(source: str) -> bool:
    return source.startswith("{")


def arguments_of(problem: Problem) -> dict[str, Any]:
    """Its operands and scalars by name, and WIDE, which says that offsets need 64 bits."""
    operands = problem.operands()
    named: dict[str, Any] = {
        each.name: Buffer(Pointer(place), each.dtype, max(problem.alignment, itemsize(each.dtype)))
        for place, each in enumerate(operands)
    }
    named |= {name: Pointer(place) for place, name in enumerate(problem.scalars, len(operands))}
    return named | {"WIDE": is_wide(*(each.span for each in operands))}


def is_wide(*offsets: int) -> bool:
    return max(offsets) > _MOST_IN_32_BITS


def scratch(offset: int = 0) -> Buffer:
    """f32 values in the workspace, from an offset that is a multiple of 16 bytes."""
    return Buffer(Pointer(None, offset), "f32")


def in_vectors(problem: Problem, size: int, *others: int) -> Multiple:
    """The size, with the most elements of one load that it and the others are multiples of."""
    return Multiple(size, widest(problem.alignment // itemsize(problem.dtype), size, *others))


def divisor(extent: int, *, wide: bool) -> tuple[int, ...]:
    """A loop's extent, as `tiles.counters` takes it."""
    multiplier, shift = division(extent)
    return (extent,) if wide else (extent, c_int32(multiplier).value, shift)


def power_of_two(size: int) -> int:
    """The least that holds it."""
    return 1 << (size - 1).bit_length()


def triton_kernel(package: str, function: str, programs: int, warps: int, given: dict[str, Any]) -> Kernel:
    """The function takes what it names of `given`, and None for the rest. Names in capitals are constants."""
    revision, functions = _read(f"{package}.kernel")
    parameters, constants, arguments = {}, {}, list[Argument]()
    for name, value in (part for each in functions[function] for part in _parts(each, given.get(each))):
        if value is None or value == () or name.isupper() or isinstance(value, Constant):
            constants[name] = value.value if isinstance(value, Constant) else value
        else:
            parameters[name], argument = _passed(value, given["WIDE"])
            arguments.append(argument)
    source = msgspec.json.encode(TritonSource(package, function, revision, warps, parameters, constants))
    return Kernel(source.decode(), function, (*arguments, *_HIDDEN), programs, 32 * warps)


def _parts(path: str, value: Any) -> list[tuple[str, Any]]:
    if type(value) is not tuple or not value or path.isupper():
        return [(path, value)]
    return [part for place, each in enumerate(value) for part in _parts(f"{path}.{place}", each)]


def nested(parts: Mapping[str, Any]) -> dict[str, Any]:
    """The tuples whose parts go by those paths."""
    names = {path.partition(".")[0] for path in parts}

    def whole(name: str) -> Any:
        inner = nested({path.partition(".")[2]: it for path, it in parts.items() if path.startswith(f"{name}.")})
        return tuple(inner[place] for place in sorted(inner, key=int))

    return {name: parts[name] if name in parts else whole(name) for name in names}


def _passed(value: Buffer | Pointer | Multiple | float, wide: bool) -> tuple[tuple[str, int], Argument]:
    if isinstance(value, Buffer):
        return (f"*{_TYPES.get(value.dtype, value.dtype)}", value.alignment), value.pointer
    if isinstance(value, Pointer):  # one of the problem's scalars
        return ("fp64", 1), value
    if isinstance(value, float):
        return ("fp32", 1), Scalar(struct.pack("f", value))
    size, multiple = value if isinstance(value, Multiple) else (value, 1)
    return ("i64" if wide else "i32", multiple), Scalar(struct.pack("q" if wide else "i", size))


@cache
def _read(module: str) -> tuple[str, dict[str, list[str]]]:
    """Its revision, which covers the kernels' modules that it imports, and each function's parameters."""
    package, _, name = module.rpartition(".")
    text = files(package).joinpath(f"{name}.py").read_text("utf-8")
    body = ast.parse(text).body
    imported = [_read(it.module)[0] for it in body if isinstance(it, ast.ImportFrom) and it.module]
    functions = {it.name: [each.arg for each in it.args.args] for it in body if isinstance(it, ast.FunctionDef)}
    return hashlib.sha256("".join((text, *imported)).encode()).hexdigest()[:16], functions
