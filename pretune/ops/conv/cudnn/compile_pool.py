"""Compile cuDNN's run-time engines in helper processes, since the frontend holds Python's lock while it compiles.

A helper is given the device's properties and opens no CUDA context, so it cannot disturb a timing.
"""

import ctypes
import multiprocessing
import signal
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from pretune.backends.cuda import libraries
from pretune.backends.cuda.code_store import spare_cores
from pretune.backends.cuda.cudnn import ERRORS, bindings
from pretune.ops.conv.cudnn import graph as conv_graph
from pretune.schema.conv import Conv
from pretune.schema.plan import CudnnPlan

_PR_SET_PDEATHSIG = 1


class CompilePool:
    def __init__(self, device_properties: str) -> None:
        self._properties = device_properties
        self._pool = _new_pool()

    def submit(self, problem: Conv, plan: CudnnPlan) -> Future[bytes]:
        try:
            return self._pool.submit(_serialized, problem, plan, self._properties)
        except BrokenProcessPool:
            self._pool = _new_pool()
            return self._pool.submit(_serialized, problem, plan, self._properties)


def _new_pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(spare_cores(), multiprocessing.get_context("spawn"), _start_helper)


def _start_helper() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    libraries.frontend_version()


def _serialized(problem: Conv, plan: CudnnPlan, properties: str) -> bytes:
    """The built plan, or no bytes if cuDNN refuses it."""
    try:
        device = bindings.create_device_properties(properties)
        graph = conv_graph.operation_graph(problem, device_property=device)
        graph.build_plan_at_index(conv_graph.add_plan(graph, plan))
        return bytes(graph.serialize(as_bytes=True))
    except ERRORS:
        return b""
