"""The device's time in one step, from PyTorch's profiler."""

from collections.abc import Generator
from contextlib import suppress
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from pretune.programs.handover import DeviceTime
from pretune.schema.aten import ATEN
from pretune.torch.measure.stopwatch import when_idle

_COVERED = {f"aten::{name.partition('.')[0]}" for name in ATEN}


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
        covered = list(filter(_is_covered, calls))
        if on_gpu:
            kernels = (each for each in events if each.device_type == DeviceType.CUDA and not each.is_user_annotation)
            whole_us = sum(kernel.time_range.elapsed_us() for kernel in kernels)
            covered_us = sum(event.self_device_time_total for event in covered)  # the profiler's own events repeat some
        else:
            whole_us = sum(event.self_cpu_time_total for event in calls)
            covered_us = sum(event.self_cpu_time_total for event in covered)
        return DeviceTime(whole_us / 1e3, min(covered_us, whole_us) / 1e3) if whole_us else None
    return None


def _is_covered(event: Any) -> bool:
    """Whether it is a call that pretune tunes, attention's backward passes too, or a part of one."""
    is_ours = event.name in _COVERED or event.name.startswith("aten::_scaled_dot_product")
    return is_ours or (event.cpu_parent is not None and _is_covered(event.cpu_parent))
