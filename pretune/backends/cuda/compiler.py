"""Compile generated kernels with NVRTC or Triton, unless their machine code is at hand."""

import hashlib
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property

import msgspec
from cuda.bindings import nvrtc

from pretune.backends.cuda.code_store import CodeStore, HelperProcesses, spare_cores
from pretune.backends.cuda.driver import CudaError
from pretune.backends.cuda.loading import Module, ProgramExecutable
from pretune.backends.interface import Code, Compiling, Executable
from pretune.backends.program import KernelLaunch, Program, ProgramSource, shared_bytes_of
from pretune.backends.triton.compiler import compile_triton, require_triton, start_helper
from pretune.backends.triton.source import is_triton
from pretune.schema.errors import PlanError


def compile_source(source: str, compute_capability: tuple[int, int]) -> bytes:
    """Machine code for that architecture. This needs no GPU. NVRTC lets other threads run."""
    if is_triton(source):
        return compile_triton(source, compute_capability)
    suffix = b"a" if compute_capability == (9, 0) else b""  # Hopper's own instructions, such as wgmma
    flags = [
        b"--gpu-architecture=sm_%d%d" % compute_capability + suffix,
        b"--std=c++17",
        b"--device-as-default-execution-space",
    ]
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


class Compiler:
    """One device's kernels."""

    def __init__(self, compute_capability: tuple[int, int]) -> None:
        self._capability = compute_capability
        self._store = CodeStore()
        self._modules: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(spare_cores(), "pretune-nvrtc")

    @cached_property
    def _triton_helpers(self) -> HelperProcesses:
        require_triton()
        return HelperProcesses(start_helper)

    def precompile(self, source: ProgramSource) -> Compiling:
        texts = {self.digest(kernel.source): kernel.source for kernel in source.kernels}
        return [self._start(digest, text) for digest, text in texts.items() if digest not in self._modules]

    def compile_all(self, sources: Iterable[str]) -> Code:
        """Less those that do not compile."""
        futures = {self.digest(source): self._start(self.digest(source), source) for source in sources}
        return {digest: future.result() for digest, future in futures.items() if not future.exception()}

    def _start(self, digest: str, source: str) -> Future[bytes]:
        pool, compile_it = (
            (self._triton_helpers, compile_triton) if is_triton(source) else (self._threads, compile_source)
        )
        return self._store.start(digest, lambda: pool.submit(compile_it, source, self._capability))[0]

    def build(self, key: str, generate: Callable[[], ProgramSource], code: Code) -> Executable:
        """The program that `code` describes under this key. Only without one is its source generated."""
        with suppress(KeyError, msgspec.DecodeError, CudaError):
            program = msgspec.msgpack.decode(code[key], type=Program)
            return ProgramExecutable(key, program, lambda name: self._loaded(name, code[name]))
        source = generate()
        names = [self.digest(kernel.source) for kernel in source.kernels]
        modules = {name: self.module(kernel.source, code) for name, kernel in zip(names, source.kernels, strict=True)}
        launches = (
            KernelLaunch(
                name,
                each.name,
                (each.blocks, 1, 1),
                (each.threads, 1, 1),
                each.shared_bytes or shared_bytes_of(modules[name].cubin),
                each.arguments,
            )
            for name, each in zip(names, source.kernels, strict=True)
        )
        return ProgramExecutable(key, Program(tuple(launches), source.workspace_bytes), modules.__getitem__)

    def module(self, source: str, code: Code) -> Module:
        """Format 1 stored machine code with no description. It is found by the digest of its source."""
        digest = self.digest(source)
        if module := self._modules.get(digest):
            return module
        with suppress(CudaError):  # compiled for a newer driver than this one
            if cubin := code.get(digest) or self._store.result(digest, wait=is_triton(source)):
                return self._loaded(digest, cubin)
        return self._loaded(digest, compile_source(source, self._capability))

    def _loaded(self, name: str, cubin: bytes) -> Module:
        module = self._modules.get(name)
        if module is None or module.cubin != cubin:
            module = self._modules[name] = Module(cubin)
        return module

    def digest(self, source: str) -> str:
        return hashlib.sha256(f"{self._capability}{source}".encode()).hexdigest()[:32]


class RangeCompiler:
    """Builds the form of each kernel that takes its sizes as arguments. It compiles only what a range's code lacks."""

    def __init__(self, exact: Compiler, code: Code | None) -> None:
        self._exact, self._code = exact, code or {}

    def precompile(self, source: ProgramSource) -> Compiling:
        return self._exact.precompile(source.for_range())

    def build(self, key: str, generate: Callable[[], ProgramSource], code: Code) -> Executable:
        """A stored description is one size's. So each size generates the source, whose digest names the code."""
        return self._exact.build("", lambda: generate().for_range(), self._code)
