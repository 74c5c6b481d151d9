"""Load NVIDIA's libraries, and read their versions from the copies really loaded."""

import ctypes
import os
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from pretune.backends.interface import NoGpu

_CUDNN = "libcudnn.so.9"
_REMEDY = "install PyTorch, or pretune's cuda12-libs or cuda13-libs extra"


class Versions(NamedTuple):
    cuda_major: int
    cudnn: str
    cublaslt: str


def load(name: str) -> ctypes.CDLL:
    """The copy that the process has, else a pip package's, else the system's."""
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
    except DynamicLibNotFoundError:
        raise NoGpu(f"NVIDIA's {name} library was not found; {_REMEDY}") from None


@cache
def frontend_version() -> str:
    """Import cuDNN's frontend, which is slow, and give the version of the cuDNN that it loads."""
    for name in ("cudart", "nvrtc", "cublasLt"):  # cuDNN opens these by bare name, which finds only what is loaded
        load(name)
    import cudnn

    try:
        return _dotted(cudnn.backend_version())
    except (RuntimeError, OSError) as error:
        raise NoGpu(f"cuDNN 9 was not found ({error}); {_REMEDY}") from None


@cache
def cudnn() -> ctypes.CDLL:
    """The copy that the process has, such as PyTorch's, else the one that the frontend finds."""
    with suppress(OSError):
        return ctypes.CDLL(_CUDNN, os.RTLD_NOLOAD)
    frontend_version()
    return ctypes.CDLL(_CUDNN)


@cache
def versions() -> Versions:
    """No binding is imported for this, so that a program with no plans never waits for one."""
    for binding in ("cudnn", "nvmath"):
        if find_spec(binding) is None:
            raise ImportError(f"No module named {binding!r}")
    lt = load("cublasLt")
    return Versions(
        lt.cublasLtGetCudartVersion() // 1000, _dotted(cudnn().cudnnGetVersion()), _dotted(lt.cublasLtGetVersion())
    )


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
