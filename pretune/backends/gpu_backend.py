"""One GPU."""

import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from pretune.backends.cuda import driver, libraries
from pretune.backends.cuda.compiler import Compiler, RangeCompiler
from pretune.backends.cuda.driver import call, cu
from pretune.backends.cuda.graphs import CudaGraph
from pretune.backends.interface import Backend, CapturedGraph, Code, Compiling, Executable, Libraries, Library
from pretune.backends.program import ProgramSource, program_key
from pretune.backends.steps import KernelStep
from pretune.backends.triton.steps import program_for
from pretune.schema.errors import CacheWarning, PlanError
from pretune.schema.plan import KernelPlan
from pretune.schema.problem import Problem
from pretune.schema.target import Target, model_slug

if TYPE_CHECKING:
    from pretune.backends.cuda.cudnn import CudnnHandle

_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_SPARE_BYTES = 512 << 20  # graphs take memory outside the program's allocator, and must not take its last
_ROOM_KEEPS_S = 1.0  # asking the driver is slow
_MOST_STEPS = 16  # that a range keeps built: those on the weights are the same at every size


def target_of(index: int) -> Target:
    major, minor, sm_count = (
        driver.attribute(index, which)
        for which in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    return Target(model_slug(driver.identity(index)[1]), (major, minor), sm_count, *libraries.versions())


class GpuBackend(Backend):
    def __init__(self, index: int, libraries_of: Callable[[str], Libraries]) -> None:
        super().__init__(libraries_of)
        self.index = index
        self.uuid, self.target = driver.identity(index)[0], target_of(index)
        version = call(cu.cuDriverGetVersion())
        self.driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
        self.memory_bytes = int(call(cu.cuDeviceTotalMem(call(cu.cuDeviceGet(index)))))
        self._context = call(cu.cuDevicePrimaryCtxRetain(call(cu.cuDeviceGet(index))))  # shared with CuPy and PyTorch
        self._lock = threading.RLock()
        self.compiler = Compiler(self.target.compute_capability)
        self._address, self._knows_green_contexts = int(self._context), version >= 12040
        self._roomy_until = 0.0

    @cached_property
    def cudnn(self) -> "CudnnHandle":
        if (loaded := libraries.frontend_version()) != self.target.cudnn:
            found = f"the process has cuDNN {self.target.cudnn}, and its frontend loaded {loaded}"
            warnings.warn(
                f"pretune: {found}; take that off LD_LIBRARY_PATH. No cuDNN plan runs.", CacheWarning, stacklevel=2
            )
            raise PlanError(found)
        from pretune.backends.cuda.cudnn import CudnnHandle

        return CudnnHandle(self.index, self.target)

    def kernel(self, step: KernelStep, code: Code) -> Executable:
        return self.compiler.build(program_key(type(step).__name__, step), lambda: program_for(step), code)

    def precompile_kernel(self, step: KernelStep) -> Compiling:
        return self.compiler.precompile(program_for(step))

    def for_any_size(self, code: Code | None = None) -> Backend:
        return RangeBackend(self, code)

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
                    if "cudnn" in vars(self):
                        self.cudnn.leave_stream()
                    cu.cuStreamDestroy(stream)

        # On a thread of its own, a forbidden call spoils only the trial, and not the capture that the caller is in.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(attempt).result()

    def record(self, executable: Executable, pointers: Sequence[int], workspace: int) -> CapturedGraph | None:
        if not self._lock.acquire(blocking=False):
            return None  # another thread is building, with the handles that the capture would take
        try:
            with self.building():
                if time.monotonic() > self._roomy_until:
                    if call(cu.cuMemGetInfo())[0] < _SPARE_BYTES:
                        raise MemoryError(f"the GPU has under {_SPARE_BYTES >> 20} MiB free")
                    self._roomy_until = time.monotonic() + _ROOM_KEEPS_S
                return CudaGraph(executable, pointers, workspace, self._recording_stream)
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


class RangeBackend(Backend):
    """A GPU as ranges build on it: with its own libraries, but with our kernels taking their sizes as arguments."""

    def __init__(self, gpu: GpuBackend, code: Code | None) -> None:
        super().__init__(gpu.libraries_of)
        self.target, self.driver, self.memory_bytes = gpu.target, gpu.driver, gpu.memory_bytes
        self._gpu, self.compiler = gpu, RangeCompiler(gpu.compiler, code)
        self._step = lru_cache(_MOST_STEPS)(lambda step: self.compiler.build("", lambda: program_for(step), {}))

    def library(self, problem: Problem, kind: type) -> Library[Any]:
        return super().library(problem, kind) if kind is KernelPlan else self._gpu.library(problem, kind)

    def kernel(self, step: KernelStep, code: Code) -> Executable:
        return self._step(step)

    def precompile_kernel(self, step: KernelStep) -> Compiling:
        return self.compiler.precompile(program_for(step))

    def for_any_size(self, code: Code | None = None) -> Backend:
        return self._gpu.for_any_size(code)

    def machine_code(self, sources: Iterable[ProgramSource]) -> Code:
        return self._gpu.compiler.compile_all(
            {kernel.source for each in sources for kernel in each.for_range().kernels}
        )
