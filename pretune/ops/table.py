"""The parts of each op, which are imported when first asked for. An op is a folder here that is named after it."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from pretune.backends import devices
from pretune.backends.interface import Backend, Libraries
from pretune.schema.plan import Plan
from pretune.schema.problem import Problem
from pretune.schema.target import TargetInfo

if TYPE_CHECKING:
    from pretune.ops.reference import Reference


def open_backend(device: devices.Device) -> Backend:
    return devices.open_backend(device, lambda op: libraries(op, "cpu" if device == "cpu" else "gpu"))


@cache
def libraries(op: str, device: Literal["cpu", "gpu"]) -> Libraries:
    found: Libraries = _part(op, device).LIBRARIES
    return found


def reference(op: str) -> "type[Reference[Any]]":
    found: type[Reference[Any]] = _part(op, "reference").REFERENCE
    return found


def baseline(op: str) -> Callable[[Any, dict[str, Any]], list[Callable[[], Any]]]:
    """This imports PyTorch. Given a problem and its operands as tensors, the function gives another for each way in
    which a program may make the call, or none if PyTorch has no such call. Those return the result, or a tuple that
    starts with it."""
    found: Callable[[Any, dict[str, Any]], list[Callable[[], Any]]] = _part(op, "baseline").calls
    return found


@cache
def rewrites(op: str) -> dict[str, ModuleType]:
    """By name, in the order in which they may be nested."""
    modules = _part(op, "rewrites").REWRITES if _has(op, "rewrites") else ()
    return {module.__name__.rpartition(".")[2]: module for module in modules}


def deviceless_heuristics(problem: Problem, info: TargetInfo) -> list[Plan] | None:
    """The library's instant choices for a GPU that is not here, or None if the op's library needs one. Raises NoGpu."""
    return _part(problem.op, "deviceless").heuristics(problem, info) if _has(problem.op, "deviceless") else None


def _has(op: str, name: str) -> bool:
    return find_spec(f"{__package__}.{op}.{name}") is not None


def _part(op: str, name: str) -> ModuleType:
    return import_module(f"{__package__}.{op}.{name}")
