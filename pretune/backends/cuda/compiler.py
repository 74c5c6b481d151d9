"""Compile generated kernels with NVRTC, load them, and launch them."""

import ctypes
import hashlib
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from cuda.bindings import nvrtc

from pretune.backends.cuda.code_store import CodeStore, spare_cores
from pretune.backends.cuda.driver import CudaError, call, cu
from pretune.backends.interface import Code, Compiling, Executable
from pretune.backends.program import Kernel
from pretune.schema.errors import PlanError


def compile_source(source: str, compute_capability: tuple[int, int]) -> bytes:
    """Machine code for that architecture. This needs no GPU, and lets other threads run."""
    flags = [b"--gpu-architecture=sm_%d%d" % compute_capability, b"--std=c++17", b"--device-as-default-execution-space"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"pretune.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise PlanError(f"NVRTC could not compile a kernel: {log.decode()[:1000]}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Module:
    """Loaded code, unloaded when the last reference to it goes."""

    def __init__(self, cubin: bytes) -> None:
        self.cubin = cubin
        self._handle = call(cu.cuModuleLoadData(cubin))
        weakref.finalize(self, _unload, self._handle, os.getpid()).atexit = False

    def function(self, name: str) -> Any:
        return call(cu.cuModuleGetFunction(self._handle, name.encode()))


def _unload(handle: Any, pid: int) -> None:
    if os.getpid() == pid:  # a forked child must not touch CUDA
        cu.cuModuleUnload(handle)


class KernelFunction:
    """A kernel whose arguments are all eight bytes wide."""

    def __init__(self, module: Module, name: str, arguments: int, threads: int) -> None:
        self._module, self._function, self._threads = module, module.function(name), threads
        self._values: Any = (ctypes.c_uint64 * arguments)()
        self._addresses = (ctypes.c_uint64 * arguments)(
            *(ctypes.addressof(self._values) + 8 * i for i in range(arguments))
        )
        self._parameters = ctypes.addressof(self._addresses)

    def __call__(self, blocks: int, arguments: Sequence[int], stream: int) -> None:
        self._values[:] = arguments
        (status,) = cu.cuLaunchKernel(self._function, blocks, 1, 1, self._threads, 1, 1, 0, stream, self._parameters, 0)
        if status:
            raise CudaError(status)


class _KernelExecutable(Executable):
    compiled = True

    def __init__(self, kernel: Kernel, digest: str, module: Module) -> None:
        self._code, self._blocks = {digest: module.cubin}, kernel.blocks
        self._launcher = KernelFunction(module, kernel.name, kernel.arguments, kernel.threads)

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        self._launcher(self._blocks, pointers, stream)

    def code(self) -> Code:
        return self._code


class Compiler:
    """One device's kernels."""

    def __init__(self, compute_capability: tuple[int, int]) -> None:
        self._capability = compute_capability
        self._store = CodeStore()
        self._modules: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(spare_cores(), "pretune-nvrtc")

    def precompile(self, kernel: Kernel) -> Compiling:
        digest = self._digest(kernel.source)
        if digest in self._modules:
            return []
        return self._store.start(digest, lambda: self._threads.submit(compile_source, kernel.source, self._capability))

    def module(self, source: str, code: Code) -> Module:
        digest = self._digest(source)
        module = self._modules.get(digest)
        if module is None:
            cubin = code.get(digest) or self._store.result(digest)
            try:
                module = Module(cubin) if cubin else None
            except CudaError:
                module = None  # compiled for a newer driver than this one
            module = self._modules[digest] = module or Module(compile_source(source, self._capability))
        return module

    def build(self, kernel: Kernel, code: Code) -> Executable:
        return _KernelExecutable(kernel, self._digest(kernel.source), self.module(kernel.source, code))

    def _digest(self, source: str) -> str:
        return hashlib.sha256(f"{self._capability}{source}".encode()).hexdigest()[:32]
