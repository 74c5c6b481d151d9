"""Load machine code, and launch it as its description says."""

import ctypes
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import count
from operator import add, itemgetter
from typing import Any

import msgspec

from pretune.backends.cuda.driver import CudaError, call, capture_mode, cu
from pretune.backends.interface import Code, Executable
from pretune.backends.program import KernelLaunch, Pointer, Program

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


class _LoadedKernel:
    """All that a launch takes is packed once, but for the stream and the pointers, which are written in one go."""

    def __init__(self, launch: KernelLaunch, module: Module) -> None:
        self.module, function = module, module.function(launch.entry)
        if launch.shared_bytes > _SHARED_WITHOUT_ASKING:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cu.cuFuncSetAttribute(function, limit, launch.shared_bytes))
        pointers = [each for each in launch.arguments if isinstance(each, Pointer)]
        self.bases = itemgetter(*(-1 if each.operand is None else each.operand for each in pointers), -1)
        self.offsets = [each.offset for each in pointers]
        # A CUlaunchConfig, which ends with the stream and a list of attributes that is empty, and then the pointers.
        shape, rest = struct.pack("7I4x", *launch.grid, *launch.block, launch.shared_bytes), f"Q16x{len(pointers)}Q"
        config = ctypes.create_string_buffer(shape, len(shape) + struct.calcsize(rest))
        self.pack = partial(struct.Struct(rest).pack_into, config, len(shape))
        words = count(ctypes.addressof(config) + len(config) - 8 * len(pointers), 8)
        self._scalars = [
            None if isinstance(each, Pointer) else ctypes.create_string_buffer(each.data) for each in launch.arguments
        ]
        addresses = _addresses([next(words) if each is None else ctypes.addressof(each) for each in self._scalars])
        handle = ctypes.c_void_p(int(function))
        self.launch = partial(_launcher(), ctypes.byref(config), handle, ctypes.byref(addresses), None)


@cache
def _launcher() -> Any:
    """With packed arguments it takes the host 4 us, and cuda-bindings' cuLaunchKernel 7."""
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


class ProgramExecutable(Executable):
    compiled = True

    def __init__(self, key: str, program: Program, module: Callable[[str], Module]) -> None:
        self._key, self._program, self.workspace_bytes = key, program, program.workspace_bytes
        self._kernels = [_LoadedKernel(launch, module(launch.code)) for launch in program.launches]

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        bases = (*pointers, workspace)
        for kernel in self._kernels:
            kernel.pack(stream, *map(add, kernel.bases(bases), kernel.offsets))
            if status := kernel.launch():
                raise CudaError(cu.CUresult(status))

    def code(self) -> Code:
        loaded = zip(self._program.launches, self._kernels, strict=True)
        machine_code = {launch.code: kernel.module.cubin for launch, kernel in loaded}
        return machine_code | {self._key: msgspec.msgpack.encode(self._program, order="sorted")}


def _addresses(addresses: Sequence[int]) -> Any:
    return (ctypes.c_uint64 * len(addresses))(*addresses)
