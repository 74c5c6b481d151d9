"""Open a device's profiler. CUDA libraries are loaded only for a GPU."""

from pretune.backends.devices import Device, open_backend
from pretune.search.measure.profiler import Profiler


def open_profiler(device: Device) -> Profiler:
    backend = open_backend(device)
    if device == "cpu":
        from pretune.search.measure.cpu_profiler import CpuProfiler

        return CpuProfiler(backend)
    from pretune.search.measure.gpu_profiler import GpuProfiler

    return GpuProfiler(backend)
