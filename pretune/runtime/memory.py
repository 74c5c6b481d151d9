"""What differs between NumPy's arrays and CuPy's: where they are, and how to get memory and a stream for a call."""

import sys
from contextlib import ExitStack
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
        return int(array.device.id)
    raise BadInput(f"{name} must be a CuPy or NumPy array, not {type(array).__module__}.{type(array).__name__}")


class HostMemory(ExitStack):
    """One call's temporaries, which go when it is left."""

    stream = 0
    capturing = False

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def workspace(self, nbytes: int) -> int:
        start = self.address(self.new(Operand("", "u8", (nbytes + 256,), (1,)), temporary=True))
        return start + -start % 256

    def new(self, operand: Operand, *, temporary: bool = False) -> Any:
        dtype, memory = numpy_dtype(operand.dtype), np.empty(operand.nbytes, np.uint8)
        self.callback(id, memory)  # holds it until the call ends
        return np.ndarray(operand.shape, dtype, memory, strides=[step * dtype.itemsize for step in operand.strides])

    def copy(self, target: Any, source: Any) -> None:
        bits = f"u{source.itemsize}"  # so that no library needs to know bf16 or FP8
        target.view(bits)[...] = source.view(bits)


class GpuMemory(HostMemory):
    def __init__(self, device: int) -> None:
        import cupy

        from pretune.backends.cuda import driver

        super().__init__()
        self._cupy, self._driver, self._device = cupy, driver, device
        self.enter_context(cupy.cuda.Device(device))
        self.stream = cupy.cuda.get_current_stream().ptr
        self.capturing = driver.is_capturing(self.stream)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def workspace(self, nbytes: int) -> int:
        if not self.capturing:
            memory = self._cupy.cuda.alloc(nbytes)  # the pool reuses it only on this stream, and so after the launch
            self.callback(id, memory)
            return int(memory.ptr)
        # The pool would hand its memory out again while the graph still used it. This belongs to the graph.
        pointer = self._driver.call(self._driver.cu.cuMemAllocAsync(nbytes, self.stream))
        self.callback(self._driver.cu.cuMemFreeAsync, pointer, self.stream)
        return int(pointer)

    def new(self, operand: Operand, *, temporary: bool = False) -> Any:
        cuda, dtype = self._cupy.cuda, numpy_dtype(operand.dtype)
        if temporary:
            unowned = cuda.UnownedMemory(self.workspace(operand.nbytes), operand.nbytes, None, self._device)
            memory = cuda.MemoryPointer(unowned, 0)
        else:
            memory = cuda.alloc(operand.nbytes)
        return self._cupy.ndarray(operand.shape, dtype, memory, [step * dtype.itemsize for step in operand.strides])
