"""cuDNN's frontend, and the handle that all its plans on a device share.

This uses the frontend's compiled graph class, and not the Python class over it, which takes five times as long to
build a plan and three times as long to launch one. That class is private, hence the pin to one frontend release.
"""

import atexit
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import cudnn

from pretune.schema.errors import PlanError

bindings = cudnn._pybind_module
ERRORS = (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)
TYPES = {"f16": "HALF", "bf16": "BFLOAT16", "f32": "FLOAT", "f64": "DOUBLE", "i32": "INT32", "i64": "INT64"}
Graph = Any

_holders: weakref.WeakSet[Any] = weakref.WeakSet()


class CudnnHandle:
    def __init__(self, index: int) -> None:
        self._index = index
        self.stream = 0  # the one that the handle is set to

    @cached_property
    def handle(self) -> int:
        return int(bindings.create_handle())

    @cached_property
    def device_properties(self) -> str:
        """With these, cuDNN's heuristics run with no GPU."""
        return str(bindings.create_device_properties(self._index).serialize())

    def use_stream(self, stream: int) -> None:
        with refusals():
            bindings._raw_set_stream(self.handle, stream)
        self.stream = stream

    def leave_stream(self) -> None:
        """Forget the stream of the latest launch, which is about to be destroyed."""
        with suppress(PlanError):
            self.use_stream(0)


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except (*ERRORS, KeyError) as error:
        raise PlanError(f"cuDNN: {str(error)[:300]}") from None


def release_at_exit(holder: Any) -> None:
    """The frontend prints a long leak report if a graph outlives the interpreter. Only `holder._graph` refers to it."""
    _holders.add(holder)


class _Released:
    def __getattr__(self, name: str) -> Any:
        raise RuntimeError("the process is exiting")


@atexit.register
def _release_graphs() -> None:
    for holder in list(_holders):
        holder._graph = _Released()
