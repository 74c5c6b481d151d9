"""Load NVIDIA's libraries, and read their versions from the copies really loaded."""

from functools import cache
from typing import NamedTuple

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from pretune.backends.interface import NoGpu

_REMEDY = "install PyTorch, or pretune's cuda12-libs or cuda13-libs extra"


class Versions(NamedTuple):
    cuda_major: int
    cudnn: str
    cublaslt: str


def load(*names: str) -> None:
    """cuDNN opens these by bare name, which finds a pip package's copy only once that is loaded."""
    try:
        for name in names:
            load_nvidia_dynamic_lib(name)
    except DynamicLibNotFoundError:
        raise NoGpu(f"NVIDIA's {name} library was not found; {_REMEDY}") from None


@cache
def cudnn_version() -> str:
    load("cudart", "nvrtc", "cublasLt")
    import cudnn

    try:
        return _dotted(cudnn.backend_version())
    except (RuntimeError, OSError) as error:
        raise NoGpu(f"cuDNN 9 was not found ({error}); {_REMEDY}") from None


@cache
def versions() -> Versions:
    cudnn = cudnn_version()
    from nvmath.bindings import cublasLt

    return Versions(cublasLt.get_cudart_version() // 1000, cudnn, _dotted(cublasLt.get_version()))


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
