"""The device's time in one step, from PyTorch's profiler."""

from collections.abc import Generator
from contextlib import suppress
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from pretune.programs.handover import DeviceTime
from pretune.torch.measure.stopwatch import when_idle
from pretune.torch.operators import ADAPTERS

_COVERED = {f"aten::{name.partition('.')[0]}" for name in ADAPTERS}


def profile_a_step(on_gpu: bool) -> Generator[bool, None, DeviceTime | None]:
    """Yields for the step. Launches stay slower after the profiler has run, so nothing may be timed after this."""
    if torch.autograd._profiler_enabled():  # the program's own
        return None
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with suppress(RuntimeError):
        when_idle()
        with torch.profiler.profile(activities=activities, acc_events=True) as profile:
            yield True
            when_idle()
        events = profile.events()
        calls = [event for event in events if event.name.startswith("aten::")]
        covered = [event for event in calls if _is_covered(event) and not _is_inside_covered(event)]
        if on_gpu:
            kernels = (each for each in events if each.device_type == DeviceType.CUDA and not each.is_user_annotation)
            whole_us = sum(kernel.time_range.elapsed_us() for kernel in kernels)
            covered_us = sum(event.device_time_total for event in covered)
        else:
            whole_us = sum(event.self_cpu_time_total for event in calls)
            covered_us = sum(event.cpu_time_total for event in covered)
        return DeviceTime(whole_us / 1e3, min(covered_us, whole_us) / 1e3) if whole_us else None
    return None


def _is_covered(event: Any) -> bool:
    return event.name in _COVERED or event.name.startswith("aten::_scaled_dot_product")  # its backward passes too


def _is_inside_covered(event: Any) -> bool:
    parent = event.cpu_parent
    return parent is not None and (_is_covered(parent) or _is_inside_covered(parent))
