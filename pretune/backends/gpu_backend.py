"""One GPU."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property

from pretune.backends.cublaslt.library import CublasLt
from pretune.backends.cuda import driver, libraries
from pretune.backends.cuda.compiler import Compiler
from pretune.backends.cuda.driver import call, cu
from pretune.backends.cuda.graphs import GraphRecording
from pretune.backends.cudnn.conv import Cudnn
from pretune.backends.interface import Backend, Code, Compiling, Executable, Recording
from pretune.backends.kernels.library import OwnKernels
from pretune.backends.kernels.steps import kernel_for
from pretune.backends.steps import KernelStep
from pretune.schema.errors import PlanError
from pretune.schema.plan import CublasLtPlan, CudnnPlan, KernelPlan
from pretune.schema.target import Target, model_slug

_SPARE_BYTES = 512 << 20  # graphs take memory outside the program's allocator, and must not take its last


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
        self._context = call(cu.cuDevicePrimaryCtxRetain(call(cu.cuDeviceGet(index))))  # shared with CuPy and PyTorch
        self._lock = threading.RLock()
        self.compiler = Compiler((major, minor))
        self.cudnn = Cudnn(index, self.target)
        self.libraries = {
            CudnnPlan: self.cudnn,
            CublasLtPlan: CublasLt(self.target),
            KernelPlan: OwnKernels(self.compiler),
        }

    def kernel(self, step: KernelStep, code: Code) -> Executable:
        return self.compiler.build(kernel_for(step), code)

    def precompile_kernel(self, step: KernelStep) -> Compiling:
        return self.compiler.precompile(kernel_for(step))

    def activate(self) -> None:
        cu.cuCtxSetCurrent(self._context)

    @contextmanager
    def building(self) -> Iterator[None]:
        # Creating a handle or loading code allocates, which a capture forbids unless this thread is relaxed.
        with self._lock, driver.capture_mode("RELAXED"):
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
                    with suppress(PlanError):
                        self.cudnn.use_stream(0)
                    cu.cuStreamDestroy(stream)

        # On a thread of its own, a forbidden call spoils only the trial, and not the capture that the caller is in.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(attempt).result()

    def record(self, executable: Executable, pointers: Sequence[int], workspace: int) -> Recording | None:
        if not self._lock.acquire(blocking=False):
            return None  # another thread is building, with the handles that the capture would take
        try:
            with self.building():
                if call(cu.cuMemGetInfo())[0] < _SPARE_BYTES:
                    return None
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
