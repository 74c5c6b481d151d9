"""Find and open devices. CUDA libraries are loaded only when a GPU is asked for."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from pretune.backends.interface import Backend, Libraries, NoGpu
from pretune.schema.target import Target

__all__ = ["Device", "Gpu", "NoGpu", "current_device", "gpu_targets", "list_gpus", "open_backend"]

Device = int | Literal["cpu"]


class Gpu(NamedTuple):
    index: int  # type: ignore[assignment]
    uuid: str
    name: str


def list_gpus() -> list[Gpu]:
    """The visible GPUs, or NoGpu. This initialises the CUDA driver, after which a forked child cannot use it."""
    with _gpu_stack():
        from pretune.backends.cuda import driver, libraries

        gpus = [Gpu(index, *driver.identity(index)) for index in range(driver.device_count())]
        libraries.versions()
        return gpus


def gpu_targets() -> list[Target]:
    """Of the visible GPUs, none of which gets a context."""
    gpus = list_gpus()
    from pretune.backends.gpu_backend import target_of

    return [target_of(gpu.index) for gpu in gpus]


def current_device() -> Device:
    """The calling thread's GPU, else the first, else the cpu."""
    try:
        list_gpus()
    except NoGpu:
        return "cpu"
    from pretune.backends.cuda import driver

    return driver.current_index()


def open_backend(device: Device, libraries_of: Callable[[str], Libraries]) -> Backend:
    if device == "cpu":
        from pretune.backends.numpy.backend import NumpyBackend

        return NumpyBackend(libraries_of)
    count = len(list_gpus())
    if not 0 <= device < count:
        raise NoGpu(f"there is no GPU {device}: this process sees {count}, numbered from 0")
    with _gpu_stack():
        from pretune.backends.gpu_backend import GpuBackend

        return GpuBackend(device, libraries_of)


@contextmanager
def _gpu_stack() -> Iterator[None]:
    """Turn a missing driver or binding into NoGpu."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoGpu("no NVIDIA driver is installed: libcuda.so.1 was not found") from None
    try:
        yield
    except ImportError as error:
        version = ctypes.c_int()
        cuda.cuDriverGetVersion(ctypes.byref(version))
        extra = "cuda12" if version.value < 13000 else "cuda13"
        raise NoGpu(f"the CUDA bindings are missing ({error}); install pretune with its {extra} extra") from error
