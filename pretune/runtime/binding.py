"""Bind a caller's arrays to a problem's operands, copying those that cannot be used where they lie."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from pretune.runtime.executor import Executor
from pretune.runtime.memory import HostMemory
from pretune.schema.calls import Strided, looks_channels_last, pointer_alignment
from pretune.schema.dtypes import LONG_NAMES, numpy_dtype
from pretune.schema.errors import BadInput
from pretune.schema.operation import scalar_words
from pretune.schema.problem import Problem
from pretune.schema.record import Policy
from pretune.schema.tensor import Operand, Shape, packed_strides

Arrays = Mapping[str, Any]
Copies = list[tuple[Any, Any]]  # targets and sources

BY_NUMPY = {numpy_dtype(name): name for name in LONG_NAMES}


class Binding(NamedTuple):
    """What holds for all calls with the same shapes, strides and options. Operands have the caller's number of axes."""

    problem: Problem
    operands: tuple[Operand, ...]
    mislaid: frozenset[str]
    outputs: tuple[Operand, ...]  # less the unwanted, which get a null pointer
    is_plain: bool  # no array is mislaid, and none is written
    only_pass: tuple[int, ...] = ()  # its number, if the call is one of the problem's passes


def strided(array: Any) -> Strided:
    size = array.itemsize
    return Strided(array.shape, [-1 if step % size else step // size for step in array.strides])


def dtype_of(name: str, array: Any, tf32: bool = False) -> str:
    if array.dtype not in BY_NUMPY:
        raise BadInput(f"{name} has dtype {array.dtype}; supported are {', '.join(map(str, BY_NUMPY))}")
    return "tf32" if tf32 and BY_NUMPY[array.dtype] == "f32" else BY_NUMPY[array.dtype]


def dtype_name(option: Any) -> Any:
    """An option may be our name of a type, NumPy's type, or None."""
    if option is None or isinstance(option, str):
        return option
    return BY_NUMPY.get(np.dtype(option), str(np.dtype(option)))


def packed_as(problem: Problem, shapes: Mapping[str, Shape]) -> Iterator[Operand]:
    """Its operands, of which those named have the caller's axes."""
    for operand in problem.operands():
        shape = shapes.get(operand.name)
        yield operand if shape is None else operand._replace(shape=shape, strides=packed_strides(shape))


def bind(
    problem: Problem, arrays: Arrays, operands: Iterable[Operand] | None = None, unwanted: Container[str] = ()
) -> Binding:
    """Check the arrays, which go by their operands' names. `operands` are the problem's as the caller holds them."""
    operands, mislaid = tuple(problem.operands() if operands is None else operands), set()
    for operand in operands:
        array, name = arrays.get(operand.name), _argument(operand, problem)
        if array is None:
            if operand.role != "out":
                raise BadInput(f"this call needs {name}")
        elif array.shape != operand.shape:
            raise BadInput(f"{name} has shape {list(array.shape)}, and this call needs {list(operand.shape)}")
        elif array.dtype != numpy_dtype(operand.dtype):
            raise BadInput(f"{name} has dtype {array.dtype}, and this call needs {numpy_dtype(operand.dtype)}")
        elif not operand.laid_out_as(strided(array).strides):
            mislaid.add(operand.name)
    if unused := arrays.keys() - {operand.name for operand in operands}:
        raise BadInput(f"{min(unused)} was given, but this call has no use for it; check its options and the dtype")
    outputs = tuple(each for each in operands if each.role != "in" and each.name not in unwanted)
    is_plain = not (mislaid or any(each.name in arrays for each in outputs))
    return Binding(problem, operands, frozenset(mislaid), outputs, is_plain)


def layout_of(*arrays: Any) -> str:
    last = any(3 <= array.ndim <= 5 and looks_channels_last(strided(array)) for array in arrays)
    return "channels_last" if last else "channels_first"


def refuse_array_facts(fields: Mapping[str, Any]) -> None:
    if fields.keys() & {"layout", "dtype", "alignment"}:
        raise BadInput("layout, dtype and alignment are read from the arrays, and cannot be given")


def refuse_other_options(op: str, given: Mapping[str, Any], *known: str) -> None:
    if unknown := given.keys() - known:
        raise BadInput(f"{op} has no option {min(unknown)!r}; its options include {', '.join(known)}")


def launch(
    executor: Executor, policy: Policy, binding: Binding, arrays: Arrays, memory: HostMemory, scalars: Sequence[float]
) -> dict[str, Any]:
    """Run the call, and return its outputs by name."""
    outputs = {it.name: arrays[it.name] if it.name in arrays else memory.new(it) for it in binding.outputs}
    pointers, problem = _pointers(binding, {**outputs, **arrays}, memory), binding.problem
    copies_back: Copies = []
    kept: Copies = []
    if not binding.is_plain or pointer_alignment(*pointers) != 16:
        stand_ins, copies_back, kept = _stand_ins(binding, arrays, memory)
        pointers = _pointers(binding, {**outputs, **arrays, **stand_ins}, memory) if stand_ins else pointers
        if (alignment := pointer_alignment(*pointers)) < 16:
            problem = replace(problem, alignment=alignment)
    policy = replace(policy, capturable=True) if memory.capturing else policy
    pointers += (*binding.only_pass, *scalar_words(scalars)) if scalars else binding.only_pass
    executor.run(problem, policy, pointers, memory.workspace, memory.stream, partial(_copy_each, memory, kept))
    _copy_each(memory, copies_back)
    return outputs


def _pointers(binding: Binding, arrays: Arrays, memory: HostMemory) -> list[int]:
    return [memory.address(arrays[each.name]) if each.name in arrays else 0 for each in binding.operands]


def _stand_ins(binding: Binding, arrays: Arrays, memory: HostMemory) -> tuple[Arrays, Copies, Copies]:
    """For the arrays that cannot be used where they lie. Then what to copy after the call, and after a failed plan."""
    given = {name: (memory.address(array), array) for name, array in arrays.items()}
    stand_ins, copies_back, kept = {}, [], []
    for operand in (each for each in binding.operands if each.name in arrays):
        array = used = arrays[operand.name]
        if operand.role != "in" and not getattr(array.flags, "writeable", True):
            raise BadInput(f"{_argument(operand, binding.problem)} is read-only")
        if operand.name in binding.mislaid or _unusable(operand, given):
            used = stand_ins[operand.name] = memory.new(operand, temporary=True)
            if operand.role != "out":
                memory.copy(used, array)
            if operand.role != "in":
                copies_back.append((array, used))
        if operand.role == "inout" and operand.name != binding.problem.result.name:  # running statistics
            kept.append((used, memory.new(operand, temporary=True)))
            memory.copy(kept[-1][1], used)
    return stand_ins, copies_back, kept


def _copy_each(memory: HostMemory, pairs: Copies) -> None:
    for target, source in pairs:
        memory.copy(target, source)


def _unusable(operand: Operand, given: Mapping[str, tuple[int, Any]]) -> bool:
    """Whether it is off its elements' alignment, or is an output that shares memory with another operand."""
    start, array = given[operand.name]
    if start % array.itemsize or operand.role == "in":
        return bool(start % array.itemsize)
    end = start + _reach(array.shape, array.strides)[1] + array.itemsize
    for name, (address, other) in given.items():
        low, high = _reach(other.shape, other.strides)
        if name != operand.name and address + low < end and start < address + high + other.itemsize:
            return True
    return False


@lru_cache(maxsize=4096)
def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """From an array's address to its lowest element and its highest, in bytes."""
    reaches = [(extent - 1) * step for extent, step in zip(shape, strides, strict=True)]
    return sum(min(0, each) for each in reaches), sum(max(0, each) for each in reaches)


def _argument(operand: Operand, problem: Problem) -> str:
    return "out" if operand.name == problem.result.name else "dy" if operand.name == "y" else operand.name
