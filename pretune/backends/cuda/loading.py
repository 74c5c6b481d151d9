"""Load machine code, and launch it as its description says."""

import ctypes
import os
import struct
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import count
from operator import add, itemgetter
from typing import Any

import msgspec

from pretune.backends.cuda.driver import CudaError, call, capture_mode, cu
from pretune.backends.interface import Code, Executable
from pretune.backends.program import KernelLaunch, Pointer, Program, Scalar

_SHARED_WITHOUT_ASKING = 48 << 10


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
        with suppress(CudaError), capture_mode("RELAXED"):  # any thread may be capturing
            cu.cuModuleUnload(handle)


class KernelFunction:
    """A kernel whose arguments are all eight bytes wide, and all given at each launch."""

    def __init__(self, module: Module, name: str, arguments: int, threads: int) -> None:
        self._module, self._function, self._threads = module, module.function(name), threads
        self._values: Any = (ctypes.c_uint64 * arguments)()
        self._addresses = _addresses([ctypes.addressof(self._values) + 8 * place for place in range(arguments)])

    def __call__(self, blocks: int, arguments: Sequence[int], stream: int) -> None:
        self._values[:] = arguments
        parameters = ctypes.addressof(self._addresses)
        call(cu.cuLaunchKernel(self._function, blocks, 1, 1, self._threads, 1, 1, 0, stream, parameters, 0))


class _LaunchConfig(ctypes.Structure):
    """A CUlaunchConfig with no attributes."""

    _fields_ = (("shape", ctypes.c_uint32 * 7), ("stream", ctypes.c_uint64), ("attributes", ctypes.c_uint64 * 2))


class _LoadedKernel:
    """All that a launch takes is packed once. `words` has the addresses at which each launch's pointers are put."""

    def __init__(self, launch: KernelLaunch, module: Module, words: Mapping[Pointer, int]) -> None:
        self.module, function = module, module.function(launch.entry)
        if launch.shared_bytes > _SHARED_WITHOUT_ASKING:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cu.cuFuncSetAttribute(function, limit, launch.shared_bytes))
        self.config = _LaunchConfig((*launch.grid, *launch.block, launch.shared_bytes))
        given = launch.arguments
        self._scalars = {each: ctypes.create_string_buffer(each.data) for each in given if isinstance(each, Scalar)}
        addresses = [words[it] if isinstance(it, Pointer) else ctypes.addressof(self._scalars[it]) for it in given]
        config, handle = ctypes.byref(self.config), ctypes.c_void_p(int(function))
        self.launch = partial(_launcher(), config, handle, ctypes.byref(_addresses(addresses)), None)


@cache
def _launcher() -> Any:
    """With packed arguments it takes the host 4 us, and cuda-bindings' cuLaunchKernel 7."""
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


class ProgramExecutable(Executable):
    compiled = True

    def __init__(self, key: str, program: Program, module: Callable[[str], Module]) -> None:
        self._key, self._program, self.workspace_bytes = key, program, program.workspace_bytes
        pointers = [*{each for launch in program.launches for each in launch.arguments if isinstance(each, Pointer)}]
        self._bases = itemgetter(*(-1 if each.operand is None else each.operand for each in pointers), -1)
        self._offsets, values = [each.offset for each in pointers], (ctypes.c_uint64 * len(pointers))()
        self._pack, self._stream = partial(struct.Struct(f"{len(pointers)}Q").pack_into, values, 0), 0
        words = dict(zip(pointers, count(ctypes.addressof(values), 8), strict=False))
        self._kernels = [_LoadedKernel(launch, module(launch.code), words) for launch in program.launches]
        self._launches = [kernel.launch for kernel in self._kernels]

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        if stream != self._stream:
            for kernel in self._kernels:
                kernel.config.stream = stream
            self._stream = stream
        self._pack(*map(add, self._bases((*pointers, workspace)), self._offsets))
        for launch in self._launches:
            if status := launch():
                raise CudaError(cu.CUresult(status))

    def code(self) -> Code:
        loaded = zip(self._program.launches, self._kernels, strict=True)
        machine_code = {launch.code: kernel.module.cubin for launch, kernel in loaded}
        return machine_code | {self._key: msgspec.msgpack.encode(self._program, order="sorted")}


def _addresses(addresses: Sequence[int]) -> Any:
    return (ctypes.c_uint64 * len(addresses))(*addresses)
