"""What differs between NumPy's arrays and CuPy's: where they are, and how to get memory and a stream for a call."""

import sys
from functools import cache, lru_cache
from typing import Any

import numpy as np

from pretune.backends.devices import Device
from pretune.schema.dtypes import numpy_dtype
from pretune.schema.errors import BadInput
from pretune.schema.tensor import Operand


def device_of(name: str, array: Any) -> Device:
    if isinstance(array, np.ndarray):
        return "cpu"
    if "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
        return int(array.data.device_id)
    raise BadInput(f"{name} must be a CuPy or NumPy array, not {type(array).__module__}.{type(array).__name__}")


@lru_cache(maxsize=4096)
def _layout(operand: Operand) -> tuple[int, Any, list[int]]:
    """Its bytes, dtype and strides in bytes."""
    dtype = numpy_dtype(operand.dtype)
    return operand.nbytes, dtype, [step * dtype.itemsize for step in operand.strides]


class HostMemory:
    """One call's temporaries, which go when it is closed."""

    stream = 0
    capturing = False

    def __init__(self) -> None:
        self._held: list[Any] = []

    def close(self) -> None:
        self._held.clear()

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def workspace(self, nbytes: int) -> int:
        start = self.address(self.new(Operand("", "u8", (nbytes + 256,), (1,)), temporary=True))
        return start + -start % 256

    def new(self, operand: Operand, *, temporary: bool = False) -> Any:
        nbytes, dtype, strides = _layout(operand)
        self._held.append(memory := np.empty(nbytes, np.uint8))
        return np.ndarray(operand.shape, dtype, memory, strides=strides)

    def copy(self, target: Any, source: Any) -> None:
        bits = f"u{source.itemsize}"  # so that no library needs to know bf16 or FP8
        target.view(bits)[...] = source.view(bits)


class GpuMemory(HostMemory):
    def __init__(self, device: int) -> None:
        super().__init__()
        cupy, driver = self._cupy, self._driver = _gpu_modules()
        self._device = device
        self._in_graph: list[Any] = []
        self._device_before = cupy.cuda.runtime.getDevice()
        if device != self._device_before:
            cupy.cuda.runtime.setDevice(device)
        self.stream = cupy.cuda.get_current_stream().ptr
        self.capturing = driver.is_capturing(self.stream)

    def close(self) -> None:
        self._held.clear()
        for pointer in self._in_graph:
            self._driver.cu.cuMemFreeAsync(pointer, self.stream)
        if self._device != self._device_before:
            self._cupy.cuda.runtime.setDevice(self._device_before)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def workspace(self, nbytes: int) -> int:
        if not self.capturing:
            self._held.append(memory := self._cupy.cuda.alloc(nbytes))  # the pool reuses it only on this stream
            return int(memory.ptr)
        # The pool would hand its memory out again while the graph still used it. This belongs to the graph.
        self._in_graph.append(pointer := self._driver.call(self._driver.cu.cuMemAllocAsync(nbytes, self.stream)))
        return int(pointer)

    def new(self, operand: Operand, *, temporary: bool = False) -> Any:
        cuda, (nbytes, dtype, strides) = self._cupy.cuda, _layout(operand)
        if temporary:
            memory = cuda.MemoryPointer(cuda.UnownedMemory(self.workspace(nbytes), nbytes, None, self._device), 0)
        else:
            memory = cuda.alloc(nbytes)
        return self._cupy.ndarray(operand.shape, dtype, memory, strides)


@cache
def _gpu_modules() -> tuple[Any, Any]:
    import cupy

    from pretune.backends.cuda import driver

    return cupy, driver
