"""cuDNN's average pooling, through its C API: the frontend has no pooling. Its maxima come with no indices."""

import ctypes
import os
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from pretune.backends.cuda import libraries
from pretune.backends.interface import Code, Executable, Library
from pretune.schema.calls import with_axes
from pretune.schema.errors import PlanError
from pretune.schema.plan import CudnnPoolPlan, Plan
from pretune.schema.pool import Pool
from pretune.schema.record import Policy
from pretune.schema.tensor import Shape, layout_strides

_TYPES = {"f32": 0, "f64": 1, "f16": 2, "bf16": 9}  # cudnnDataType_t
_WITH_PADDING, _WITHOUT_PADDING, _PROPAGATE_NAN = 1, 2, 1
_Address = ctypes.c_void_p


class CudnnPooling(Library[Pool]):
    @cached_property
    def _handle(self) -> _Address:
        handle = _Address()
        _call("Create", ctypes.byref(handle))
        return handle

    def heuristics(self, problem: Pool, policy: Policy) -> Iterable[Plan]:
        return ()

    def listed(self, problem: Pool, workspace_limit: int) -> Iterable[Plan]:
        return [CudnnPoolPlan()] if _accepts(problem) else []

    def build(self, problem: Pool, plan: CudnnPoolPlan, code: Code) -> Executable:
        if not _accepts(problem):
            raise PlanError("cuDNN averages aligned tensors whose windows stay inside an even padding")
        return _Pooling(self._handle, problem)


class _Pooling(Executable):
    def __init__(self, handle: _Address, problem: Pool) -> None:
        self._handle, self._forward = handle, problem.direction == "forward"
        lift = len(problem.window) == 1  # cuDNN has no 1-D pooling
        axes, mode = len(problem.window) + lift, _WITH_PADDING if problem.count_padding else _WITHOUT_PADDING
        padding = tuple(before for before, _ in problem.padding)
        window = (
            _ints((1,) * lift + problem.window),
            _ints((0,) * lift + padding),
            _ints((1,) * lift + problem.stride),
        )
        self._window = self._descriptor("Pooling", mode, _PROPAGATE_NAN, axes, *window)
        self._x, self._y = (
            self._descriptor(
                "Tensor", _TYPES[problem.dtype], axes + 2, _ints(shape), _ints(layout_strides(shape, problem.layout))
            )
            for shape in (with_axes(problem.input, axes + 2), with_axes(problem.output, axes + 2))
        )
        real = ctypes.c_double if problem.dtype == "f64" else ctypes.c_float
        self._one, self._zero = ctypes.byref(real(1)), ctypes.byref(real(0))

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        source, result = map(_Address, pointers)
        _call("SetStream", self._handle, _Address(stream))
        start = (self._handle, self._window, self._one)
        if self._forward:
            _call("PoolingForward", *start, self._x, source, self._zero, self._y, result)
        else:  # an average's gradient needs neither y nor x
            _call("PoolingBackward", *start, None, None, self._y, source, None, None, self._zero, self._x, result)

    def _descriptor(self, kind: str, *settings: Any) -> _Address:
        descriptor = _Address()
        _call(f"Create{kind}Descriptor", ctypes.byref(descriptor))
        weakref.finalize(self, _destroy, kind, descriptor, os.getpid()).atexit = False
        _call(f"Set{kind}NdDescriptor", descriptor, *settings)
        return descriptor


def _destroy(kind: str, descriptor: _Address, pid: int) -> None:
    if os.getpid() == pid:
        _call(f"Destroy{kind}Descriptor", descriptor)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(libraries.cudnn(), f"cudnn{name}")(*arguments):
        raise PlanError(f"cuDNN: {name} answered {status}")


def _ints(values: Shape) -> Any:
    return (ctypes.c_int * len(values))(*values)


def _accepts(problem: Pool) -> bool:
    if problem.mode != "average" or problem.ceil or problem.size or problem.alignment < 16:
        return False
    fits = all(operand.size < 2**31 for operand in problem.operands())
    return fits and all(before == after for before, after in problem.padding)
