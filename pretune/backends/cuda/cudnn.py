"""cuDNN's frontend, and the handle that all its plans on a device share.

This uses the frontend's compiled graph class, and not the Python class over it, which takes five times as long to
build a plan and three times as long to launch one. That class is private, hence the pin to one frontend release.
"""

import atexit
import ctypes
import hashlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import cudnn
import msgspec

from pretune.backends.interface import Code
from pretune.schema.bounded import Recent
from pretune.schema.errors import PlanError
from pretune.schema.target import Target

bindings = cudnn._pybind_module
ERRORS = (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)
TYPES = {"f16": "HALF", "bf16": "BFLOAT16", "f32": "FLOAT", "f64": "DOUBLE", "i32": "INT32", "i64": "INT64"}
Graph = Any
_MOST_COMPILED = 256

_holders: weakref.WeakSet[Any] = weakref.WeakSet()


class CompiledGraph:
    def __init__(self, digest: str, graph: Graph, index: int, serialized: bytes | None) -> None:
        self._digest, self._graph, self.index, self._serialized = digest, graph, index, serialized
        self.workspace_bytes = int(graph.get_workspace_size_plan_at_index(index))
        release_at_exit(self)

    @cached_property
    def code(self) -> Code:
        with suppress(*ERRORS):
            return {self._digest: self._serialized or bytes(self._graph.serialize(as_bytes=True))}
        return {}


class CudnnHandle:
    def __init__(self, index: int, target: Target) -> None:
        self._index, self._target = index, target
        self._compiled = Recent[str, CompiledGraph](_MOST_COMPILED)
        self.stream = 0  # the one that the handle is set to

    @cached_property
    def handle(self) -> int:
        return int(bindings.create_handle())

    @cached_property
    def device_properties(self) -> str:
        """With these, cuDNN's heuristics run with no GPU."""
        return str(bindings.create_device_properties(self._index).serialize())

    def compiled(self, described: object, make: Callable[..., Graph], place: int, code: Code) -> CompiledGraph:
        """The engine at that place among those that cuDNN proposes. `described` is all that the graph depends on."""
        named = msgspec.msgpack.encode((cudnn.__version__, self._target, described, place), order="sorted")
        digest = hashlib.sha256(named).hexdigest()[:32]
        if compiled := self._compiled.get(digest):
            return compiled
        with suppress(*ERRORS):
            if digest in code:
                graph = bindings.backend_graph(handle=self.handle)
                graph.deserialize(self.handle, code[digest], run_warmup=False)
                return self._compiled.add(digest, CompiledGraph(digest, graph, 0, code[digest]))
        with refusals():
            graph = make(handle=self.handle)
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            if not 0 <= place < graph.get_execution_plan_count():
                raise PlanError("cuDNN proposes no such engine")
            graph.build_plan_at_index(place)
            return self._compiled.add(digest, CompiledGraph(digest, graph, place, None))

    def execute(self, built: Any, pointers: Any, workspace: int, stream: int) -> None:
        """`built` has a `_graph` and the `index` of its plan. `pointers` is a ctypes array, in the tensors' order."""
        if stream != self.stream:
            self.use_stream(stream)
        try:
            address = ctypes.addressof(pointers)
            built._graph._execute_with_raw_ptrs(address, len(pointers), workspace, self.handle, built.index)
        except ERRORS as error:
            raise PlanError(f"cuDNN: {str(error)[:300]}") from None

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
