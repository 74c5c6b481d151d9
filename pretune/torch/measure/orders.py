"""Do, in one of a program's processes, as the `pretune try`, `run` or `compare` above it says."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import torch

from pretune import settings
from pretune.programs.handover import HOOKED, STEPPING, Handover
from pretune.programs.holding import hold_for_good, refuse
from pretune.runtime.switches import Disabled
from pretune.torch import control, internals
from pretune.torch.measure.recording import Recorder
from pretune.torch.measure.step_timer import StepTimer
from pretune.torch.measure.steps import MarkerCall, StepFinder


def enable_for_run() -> None:
    config = settings.load()
    if not config.run_options:
        return
    handover, folder = msgspec.json.decode(config.run_options.read_bytes(), type=Handover), config.run_options.parent
    orders, device = handover.orders, handover.options.get("device", "cuda")
    with suppress(OSError):
        (folder / HOOKED).touch()
    needs_gpu = orders.cut_short and device == "cuda"
    # With CUDA_VISIBLE_DEVICES set, this may be a helper that was given no GPU. Its first step will tell.
    if needs_gpu and (torch.version.cuda is None or not config.chooses_gpus):
        _require_gpu(folder)
    if orders.cut_short and (reason := internals.unsupported(device)):
        refuse(folder, reason)
    if orders.schedule and Disabled(config.disable).everything:
        refuse(folder, "there is nothing to compare: PRETUNE_DISABLE is set")
    recorder = Recorder(folder, orders.most_steps)
    control.recorder = recorder.counter if orders.record else None
    if orders.schedule is None or orders.schedule.on:
        control.enable(**handover.options)
    begin_steps = partial(_begin_steps, folder, needs_gpu)
    if orders.schedule:
        timer = StepTimer(folder, orders.schedule, recorder if orders.record else None, handover.options)
        StepFinder(timer.on_step, begin_steps).install()
    elif orders.record and control.current:
        StepFinder(partial(_record_step, folder, recorder), begin_steps).install()


def _require_gpu(folder: Path) -> None:
    if not torch.cuda.device_count():  # which, unlike is_available(), leaves a later fork free to use CUDA
        refuse(folder, f"PyTorch {torch.__version__} finds no GPU (--device cpu tries pretune without one)")


def _begin_steps(folder: Path, needs_gpu: bool) -> None:
    if needs_gpu:
        _require_gpu(folder)
    with suppress(OSError):
        (folder / f"{os.getpid()}{STEPPING}").touch()


def _record_step(folder: Path, recorder: Recorder, step: MarkerCall) -> None:
    if recorder.count_step(step):
        if control.current:
            control.current.report()
        hold_for_good(folder)
