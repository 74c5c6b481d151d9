"""Wall time and peak memory, with the GPUs' queued work counted in."""

import time

import torch

from pretune.torch.internals import C


def _gpus_in_use() -> list[int]:
    """Asking any other would give it a context. The current one need not be among them."""
    if not torch.cuda.is_initialized():
        return []
    return [index for index in range(torch.cuda.device_count()) if C._cuda_hasPrimaryContext(index)]


def gpu_uuids() -> list[str]:
    """Of those in use, as nvidia-smi spells them. A launcher may have changed their indices."""
    return [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in _gpus_in_use()]


def when_idle() -> float:
    """The time in seconds, once the GPUs have finished their work."""
    for index in _gpus_in_use():
        torch.cuda.synchronize(index)
    return time.perf_counter()


class Stopwatch:
    """Starting one resets PyTorch's peak memory statistics."""

    def __init__(self) -> None:
        for index in _gpus_in_use():
            torch.cuda.reset_peak_memory_stats(index)
        self._began = when_idle()

    def read(self) -> tuple[float, int]:
        """Milliseconds, and the most bytes that PyTorch had allocated, summed over the GPUs."""
        elapsed_ms = (when_idle() - self._began) * 1e3
        return elapsed_ms, sum(torch.cuda.max_memory_allocated(index) for index in _gpus_in_use())
