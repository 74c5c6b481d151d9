"""The profiler of a GPU."""

import ctypes
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from pretune.backends.cuda import driver
from pretune.backends.cuda.driver import CudaError, call, cu
from pretune.backends.cuda.loading import KernelFunction
from pretune.backends.gpu_backend import GpuBackend
from pretune.backends.interface import Backend
from pretune.backends.kernels.source import assemble, blocks_for
from pretune.backends.profiler import MOST_SUSPECTS, Array, Contraction, Launch, Profiler
from pretune.schema.errors import PlanError
from pretune.schema.tensor import Operand
from pretune.search.contract import DeviceBusy, DeviceLost, MemoryShort, Untunable
from pretune.search.measure.contraction import contraction_source
from pretune.search.measure.throttling import Throttling

_DTYPES = ("f16", "bf16", "f32", "f64", "e4m3", "e5m2", "u8", "i64")  # as gpu_profiler.cu numbers them
_ARGUMENTS = {"fill": 9, "digest": 3, "gather": 5, "suspects": 11, "block": 2, "longest_pause": 2}
_STAGED_ELEMENTS = 1 << 18
_BLOCK_LIMIT_NS = 100_000_000
_PROBE_NS, _PAUSE_NS, _PROBES = 3_000_000, 100_000, 3
_MARGIN_BYTES = 256 << 20  # for the libraries' code and a workspace


class GpuProfiler(Profiler):
    time_scale = 1.0
    reference_terms = 1 << 29

    def __init__(self, backend: Backend) -> None:
        assert isinstance(backend, GpuBackend)
        self.backend = self._gpu = backend
        self.pytorch_device = f"cuda:{backend.index}"
        backend.activate()
        self.stream = driver.new_stream()
        module = backend.compiler.module(assemble(__package__, "gpu_profiler", {}, largest=0), {})
        self._kernels = {
            name: KernelFunction(module, name, count, 1 if name in ("block", "longest_pause") else 256)
            for name, count in _ARGUMENTS.items()
        }
        self._input, self._output = self.allocate(8 * _STAGED_ELEMENTS), self.allocate(16 * _STAGED_ELEMENTS)
        self.cache_bytes = driver.attribute(backend.index, "L2_CACHE_SIZE")
        self._flush_bytes = 2 * self.cache_bytes
        self._flushed = self.allocate(self._flush_bytes)
        flag = int(call(cu.cuMemHostAlloc(8, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
        self._released, self._released_on_device = (
            ctypes.c_uint64.from_address(flag),
            int(call(cu.cuMemHostGetDevicePointer(flag, 0))),
        )
        self._events: list[Any] = []
        self._throttling = Throttling(backend.uuid or "")
        self._reference = lru_cache(4)(self._reference)  # type: ignore[method-assign]

    def require_memory(self, nbytes: int) -> None:
        free, total = call(cu.cuMemGetInfo())
        need = f"tuning needs {nbytes + _MARGIN_BYTES >> 20} MiB"
        if nbytes + _MARGIN_BYTES > free:
            if nbytes + _MARGIN_BYTES < 0.75 * total:
                raise MemoryShort(f"{need}, and other processes leave {free >> 20} MiB of the GPU's {total >> 20} MiB")
            raise Untunable(f"does not fit in memory: {need}, and the GPU has {free >> 20} MiB free")

    def allocate(self, nbytes: int) -> int:
        try:
            return int(call(cu.cuMemAlloc(nbytes)))
        except CudaError as error:
            raise (
                MemoryError(f"{nbytes} bytes do not fit on the GPU") if error.out_of_memory else DeviceLost(str(error))
            ) from None

    def free(self, pointer: int) -> None:
        cu.cuMemFree(pointer)  # after a fault this fails too, and must not hide it

    def poison(self, pointer: int, nbytes: int) -> None:
        _alive(cu.cuMemsetD8Async(pointer, 0xFF, nbytes, self.stream))

    def fill(self, pointer: int, operand: Operand, values: Array) -> None:
        self._run("fill", operand.size, pointer, self._upload(values), len(values), values.itemsize, *_walk(operand))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        _alive(cu.cuMemcpyDtoDAsync(target, source, nbytes, self.stream))

    def digest(self, pointer: int, nbytes: int) -> int:
        _alive(cu.cuMemsetD8Async(self._output, 0, 8, self.stream))
        self._run("digest", nbytes // 16, pointer, nbytes // 16, self._output)
        return int(self._download(1, np.uint64)[0])

    def gather(self, pointer: int, dtype: str, offsets: Array) -> Array:
        parts = []
        for some in _staged(offsets):
            self._run("gather", len(some), pointer, _DTYPES.index(dtype), self._upload(some), len(some), self._output)
            parts.append(self._download(len(some), np.float64))
        return np.concatenate(parts)

    def contract(self, contraction: Contraction, pointers: Mapping[str, int], points: Array) -> tuple[Array, Array]:
        factors = [pointers[factor.buffer] for factor in contraction.factors]
        parts = []
        for some in _staged(points):
            self._reference(contraction)(len(some), (*factors, self._upload(some), self._output), self.stream)
            parts.append(self._download(2 * len(some), np.float64))
        results = np.concatenate(parts)
        return results[::2], results[1::2]

    def suspects(
        self, pointer: int, other: int, operand: Operand, absolute: float, relative: float, most: int = MOST_SUSPECTS
    ) -> Array:
        _alive(cu.cuMemsetD8Async(self._output, 0, 8, self.stream))
        bounds, dtype = self._upload(np.array([absolute, relative], np.float64)), _DTYPES.index(operand.dtype)
        self._run("suspects", operand.size, pointer, other, dtype, bounds, self._output, most, *_walk(operand))
        count = min(most, int(self._download(1, np.int64)[0]))
        return self._download(1 + count, np.int64)[1:] if count else np.zeros(0, np.int64)

    def time_us(self, launch: Launch, samples: int, repeats: int = 1, *, flush: bool = False) -> list[float]:
        self._events += [_alive(cu.cuEventCreate(0)) for _ in range(2 * samples - len(self._events))]
        pairs = list(zip(self._events[0 : 2 * samples : 2], self._events[1::2], strict=False))
        self._released.value = 0
        self._kernels["block"](1, (self._released_on_device, _BLOCK_LIMIT_NS), self.stream)
        try:
            for start, stop in pairs:
                if flush:
                    self.poison(self._flushed, self._flush_bytes)
                _alive(cu.cuEventRecord(start, self.stream))
                for _ in range(repeats):
                    launch()
                _alive(cu.cuEventRecord(stop, self.stream))
        finally:
            self._released.value = 1
        self.synchronize()
        return [_alive(cu.cuEventElapsedTime(start, stop)) * 1e3 / repeats for start, stop in pairs]

    def synchronize(self) -> None:
        _alive(cu.cuCtxSynchronize())

    def run_captured(self, launch: Launch) -> bool:
        with driver.captured(self.stream, launch) as graph:
            status, runnable = (True, None) if graph is None else cu.cuGraphInstantiate(graph, 0)
        if status:
            with suppress(PlanError):
                launch()  # takes up the error that the library may still hold from the failed capture
            return False
        _alive(cu.cuGraphLaunch(runnable, self.stream))
        self.synchronize()
        cu.cuGraphExecDestroy(runnable)
        return True

    def require_quiet(self) -> None:
        if reason := self._throttling.reason():
            raise DeviceBusy(f"the GPU is throttling: {reason}")
        if all(self.longest_pause_ns() > _PAUSE_NS for _ in range(_PROBES)):
            raise DeviceBusy("another process is running work on the GPU")

    def longest_pause_ns(self) -> int:
        self._run("longest_pause", 1, _PROBE_NS, self._output)
        return int(self._download(1, np.uint64)[0])

    def device_properties(self) -> str | None:
        return self._gpu.cudnn.device_properties

    def _reference(self, contraction: Contraction) -> KernelFunction:
        module = self._gpu.compiler.module(contraction_source(contraction), {})
        return KernelFunction(
            module, "contraction", len(contraction.factors) + 2, 256 if prod(contraction.summed) > 4096 else 32
        )

    def _run(self, name: str, elements: int, *arguments: int) -> None:
        try:
            self._kernels[name](
                max(1, min(blocks_for(elements), 16 * self._gpu.target.sm_count)), arguments, self.stream
            )
        except CudaError as error:
            raise DeviceLost(str(error)) from None

    def _upload(self, values: Array) -> int:
        values = np.ascontiguousarray(values)
        _alive(cu.cuMemcpyHtoDAsync(self._input, values.ctypes.data, values.nbytes, self.stream))
        self.synchronize()
        return self._input

    def _download(self, count: int, dtype: type) -> Array:
        values: Array = np.empty(count, dtype)
        _alive(cu.cuMemcpyDtoHAsync(values.ctypes.data, self._output, values.nbytes, self.stream))
        self.synchronize()
        return values


def _alive(returned: tuple[Any, ...]) -> Any:
    """The profiler's own calls are sound, so one fails only if a kernel has broken the context."""
    try:
        return call(returned)
    except CudaError as error:
        raise DeviceLost(str(error)) from None


def _staged(indices: Array) -> list[Array]:
    return [
        indices[start : start + _STAGED_ELEMENTS].astype(np.int64) for start in range(0, len(indices), _STAGED_ELEMENTS)
    ]


def _walk(operand: Operand) -> tuple[int, ...]:
    """Size, rows, columns, batch stride and row stride: a walk over every element, and no gap."""
    axes = sorted(
        (
            (stride, extent)
            for stride, extent in zip(operand.strides, operand.shape, strict=True)
            if extent > 1 and stride
        )
    )
    runs = [(1, 1)]
    for stride, extent in axes:
        runs += [(runs[-1][0], runs.pop()[1] * extent) if stride == prod(runs[-1]) else (stride, extent)]
    if not 1 < len(runs) <= 3:  # only an input has more, and its gaps are filled too
        return (operand.span, 1, operand.span, 0, 0)
    (_, columns), (row_stride, rows), (batch_stride, batch) = (*runs, (0, 1))[:3]
    return (batch * rows * columns, rows, columns, batch_stride, row_stride)
