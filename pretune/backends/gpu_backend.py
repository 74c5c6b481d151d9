"""One GPU."""

import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from pretune.backends.any_size import AnySizeBackend
from pretune.backends.cuda import driver, libraries
from pretune.backends.cuda.compiler import Compiler
from pretune.backends.cuda.driver import call, cu
from pretune.backends.cuda.graphs import GraphRecording
from pretune.backends.cudnn.pool import CudnnPooling
from pretune.backends.interface import Backend, Code, Compiling, Executable, Library, NoGpu, Recording
from pretune.backends.kernels.attention_loop import AttentionLoop
from pretune.backends.kernels.library import OwnKernels
from pretune.backends.kernels.steps import kernel_for
from pretune.backends.program import ProgramSource, program_key
from pretune.backends.pytorch.library import PyTorchAttention
from pretune.backends.steps import KernelStep
from pretune.schema.errors import CacheWarning, PlanError
from pretune.schema.plan import (
    AttentionLoopPlan,
    CublasLtPlan,
    CudnnAttentionPlan,
    CudnnPlan,
    CudnnPoolPlan,
    KernelPlan,
    PyTorchPlan,
)
from pretune.schema.problem import Problem
from pretune.schema.target import Target, model_slug

if TYPE_CHECKING:
    from pretune.backends.cudnn.conv import Cudnn

_KINDS_OF_PLAN: dict[str, tuple[type, ...]] = {
    "conv": (CudnnPlan, KernelPlan),
    "gemm": (CublasLtPlan, KernelPlan),
    "pool": (KernelPlan, CudnnPoolPlan),
    "attention": (CudnnAttentionPlan, PyTorchPlan, AttentionLoopPlan),
}
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_SPARE_BYTES = 512 << 20  # graphs take memory outside the program's allocator, and must not take its last
_ROOM_KEEPS_S = 1.0  # asking the driver is slow


class GpuBackend(Backend):
    def __init__(self, index: int) -> None:
        self.index = index
        self.uuid, name = driver.identity(index)
        major, minor, sm_count = (
            driver.attribute(index, which)
            for which in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        self.target = Target(model_slug(name), (major, minor), sm_count, *libraries.versions())
        version = call(cu.cuDriverGetVersion())
        self.driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
        self.memory_bytes = int(call(cu.cuDeviceTotalMem(call(cu.cuDeviceGet(index)))))
        self._context = call(cu.cuDevicePrimaryCtxRetain(call(cu.cuDeviceGet(index))))  # shared with CuPy and PyTorch
        self._lock = threading.RLock()
        self.compiler = Compiler((major, minor))
        self._address, self._knows_green_contexts = int(self._context), version >= 12040
        self._libraries: dict[type, Library] = {}
        self._roomy_until = 0.0

    def kinds_of_plan(self, problem: Problem) -> Sequence[type]:
        return _KINDS_OF_PLAN[problem.op]

    def library(self, kind: type) -> Library:
        if kind not in self._libraries:
            try:
                self._libraries[kind] = _LIBRARIES[kind](self)
            except (ImportError, NoGpu) as error:
                raise PlanError(str(error)) from error
        return self._libraries[kind]

    def device_properties(self) -> str:
        """cuDNN's, which let its heuristics run with no GPU."""
        return cast("Cudnn", self.library(CudnnPlan)).device_properties

    def kernel(self, step: KernelStep, code: Code) -> Executable:
        return self.compiler.build(
            program_key(type(step).__name__, step), lambda: ProgramSource((kernel_for(step),)), code
        )

    def precompile_kernel(self, step: KernelStep) -> Compiling:
        return self.compiler.precompile(ProgramSource((kernel_for(step),)))

    def for_any_size(self, code: Code | None = None) -> Backend:
        return AnySizeBackend(self, self.compiler, code)

    def activate(self) -> None:
        if not int(cu.cuCtxGetCurrent()[1]):
            cu.cuCtxSetCurrent(self._context)

    def has_whole_device(self, stream: int) -> bool:
        current = int(cu.cuCtxGetCurrent()[1])
        if not current:
            cu.cuCtxSetCurrent(self._context)
        elif current != self._address:
            return False
        return not (stream and self._knows_green_contexts and int(cu.cuStreamGetGreenCtx(stream)[1] or 0))

    def relax(self) -> Any:
        return cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]

    def restore(self, before: Any) -> None:
        cu.cuThreadExchangeStreamCaptureMode(before)

    def is_idle(self, stream: int) -> bool:
        with self._entered():
            return not cu.cuStreamQuery(stream)[0]

    @contextmanager
    def building(self) -> Iterator[None]:
        with self._lock, self._entered():
            yield

    @contextmanager
    def _entered(self) -> Iterator[None]:
        """In the device's own context, and relaxed: a capture on any thread would forbid allocating and querying."""
        with driver.capture_mode("RELAXED"):
            call(cu.cuCtxPushCurrent(self._context))
            try:
                yield
            finally:
                call(cu.cuCtxPopCurrent())

    def can_capture(self, executable: Executable, pointers: Sequence[int], workspace: int) -> bool:
        def attempt() -> bool:
            self.activate()
            with driver.capture_mode("THREAD_LOCAL"):
                stream = driver.new_stream()
                try:
                    with driver.captured(stream, lambda: executable.launch(pointers, workspace, stream)) as graph:
                        return graph is not None
                finally:
                    for library in self._libraries.values():
                        library.leave_stream()
                    cu.cuStreamDestroy(stream)

        # On a thread of its own, a forbidden call spoils only the trial, and not the capture that the caller is in.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(attempt).result()

    def record(self, executable: Executable, pointers: Sequence[int], workspace: int) -> Recording | None:
        if not self._lock.acquire(blocking=False):
            return None  # another thread is building, with the handles that the capture would take
        try:
            with self.building():
                if time.monotonic() > self._roomy_until:
                    if call(cu.cuMemGetInfo())[0] < _SPARE_BYTES:
                        raise MemoryError(f"the GPU has under {_SPARE_BYTES >> 20} MiB free")
                    self._roomy_until = time.monotonic() + _ROOM_KEEPS_S
                return GraphRecording(executable, pointers, workspace, self._recording_stream)
        finally:
            self._lock.release()

    @cached_property
    def _recording_stream(self) -> int:
        return driver.new_stream()

    def check(self) -> None:
        self.activate()
        pointer = call(cu.cuMemAlloc(256))
        call(cu.cuMemsetD8(pointer, 0, 256))
        call(cu.cuCtxSynchronize())
        call(cu.cuMemFree(pointer))


def _cudnn(backend: GpuBackend) -> Library:
    if (loaded := libraries.frontend_version()) != backend.target.cudnn:
        found = f"the process has cuDNN {backend.target.cudnn}, and its frontend loaded {loaded}"
        warnings.warn(
            f"pretune: {found}; take that off LD_LIBRARY_PATH. No cuDNN plan runs.", CacheWarning, stacklevel=2
        )
        raise PlanError(found)
    from pretune.backends.cudnn.conv import Cudnn

    return Cudnn(backend.index, backend.target)


def _cudnn_attention(backend: GpuBackend) -> Library:
    convolutions = cast("Cudnn", backend.library(CudnnPlan))
    from pretune.backends.cudnn.attention import CudnnAttention

    return CudnnAttention(convolutions, backend.compiler, backend.target)


def _cublaslt(backend: GpuBackend) -> Library:
    from pretune.backends.cublaslt.library import CublasLt

    return CublasLt(backend.target)


# Each is made for its first plan: the bindings are slow to import, and one that fails leaves the others in use.
_LIBRARIES: dict[type, Callable[[GpuBackend], Library]] = {
    CudnnPlan: _cudnn,
    CublasLtPlan: _cublaslt,
    CudnnAttentionPlan: _cudnn_attention,
    PyTorchPlan: lambda backend: PyTorchAttention(backend.index),
    AttentionLoopPlan: lambda backend: AttentionLoop(backend.compiler),
    CudnnPoolPlan: lambda backend: CudnnPooling(),
    KernelPlan: lambda backend: OwnKernels(backend.compiler),
}
