"""Open a device's profiler. CUDA libraries are loaded only for a GPU."""

import sys
from importlib.util import find_spec

from pretune import settings
from pretune.backends.devices import Device
from pretune.backends.profiler import Profiler
from pretune.ops.table import open_backend


def open_profiler(device: Device) -> Profiler:
    pytorch = _pytorch_version(device)  # first, so that the target is that of the libraries that PyTorch loads
    backend = open_backend(device)
    if device == "cpu":
        from pretune.search.measure.cpu_profiler import CpuProfiler

        profiler: Profiler = CpuProfiler(backend)
    else:
        from pretune.search.measure.gpu_profiler import GpuProfiler

        profiler = GpuProfiler(backend)
    profiler.pytorch = pytorch
    return profiler


def _pytorch_version(device: Device) -> str | None:
    """None if there is no PyTorch that runs on the device, or the settings keep it out."""
    if settings.load().baseline.strip().lower() == "library" or find_spec("torch") is None:
        return None
    try:
        import torch
    except (ImportError, OSError) as error:
        print(f"PyTorch does not import, so the baseline is the library's heuristic: {error}", file=sys.stderr)
        return None
    return str(torch.__version__) if device == "cpu" or torch.cuda.is_available() else None
