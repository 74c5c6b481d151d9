"""Time a process's steps as `try` or `compare` has scheduled them. No clock decides, so ranks switch together."""

import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch

from pretune.programs.handover import REPORT, Schedule, StepReport, TimedTurn
from pretune.programs.holding import hold, hold_for_good, refuse
from pretune.torch import control
from pretune.torch.eager.hand_back import has_one_caller
from pretune.torch.measure.device_time import profile_a_step
from pretune.torch.measure.recording import Recorder
from pretune.torch.measure.steps import MarkerCall
from pretune.torch.measure.stopwatch import Stopwatch, gpu_uuids, when_idle
from pretune.torch.sites.router import warn


class StepTimer:
    def __init__(self, folder: Path, schedule: Schedule, recorder: Recorder | None, options: dict[str, Any]) -> None:
        """`options` are those of `enable`."""
        self._folder, self._schedule, self._recorder, self._options = folder, schedule, recorder, options
        self._installation = control.current
        self._imported = self._stepped = time.perf_counter()
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._report, self._turns, self._warm_steps = StepReport(), self._take_turns(), 0
        self._path = self._folder / f"{os.getpid()}-{os.urandom(4).hex()}{REPORT}"

    def on_step(self, step: MarkerCall) -> None:
        report, marker = self._report, step.marker
        if self._recorder and not report.warmed_up:
            self._recorder.count_step(step)
        if not marker.finished or marker is not step.leader:
            return
        if control.current is not self._installation:
            refuse(self._folder, "there is nothing to compare: the program turns pretune on or off itself")
        if step.replays_graphs:
            report.cannot_switch = "the program's CUDA graphs keep the kernels that they were captured with"
        elif threading.current_thread() is not threading.main_thread() or not has_one_caller():
            report.cannot_switch = "threads other than the main one run PyTorch"
        if not report.warmed_up:
            self._warm_up(step)
            if not report.warmed_up:
                return
            self._hold_for_tuning(self._recorder, step) if self._recorder else hold(self._folder)
        elif marker.name != report.marker:
            report.later_marker = marker.name
        else:
            report.steps = marker.finished
        if report.later_marker or not next(self._turns, False):
            self._write()
            if self._installation:
                self._installation.report()
            hold_for_good(self._folder)

    def _hold_for_tuning(self, recorder: Recorder, step: MarkerCall) -> None:
        recorder.count_step(step, last=True)
        torch.cuda.empty_cache()  # tuning needs the memory
        hold(self._folder)
        control.recorder = None
        if self._installation:
            self._installation.close(quietly=True)  # the warm-up's misses are no news
        control.enable(**self._options)
        self._installation = control.current

    def _warm_up(self, step: MarkerCall) -> None:
        report, ended = self._report, when_idle()
        step_ms, self._stepped = (ended - self._stepped) * 1e3, ended
        report.warm_step_ms, report.gpus = min(report.warm_step_ms or step_ms, step_ms), gpu_uuids()
        if step.marker.name != report.marker:
            report.warm_step_ms = 0
            report.first_step_ms = (ended - (step.began or self._imported)) * 1e3
            report.start_up_ms = (ended - self._imported) * 1e3
            report.is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._warm_steps += step.is_sure
        report.marker, report.steps = step.marker.name, step.marker.finished
        report.warmed_up = self._warm_steps >= self._schedule.warmup
        self._write()

    def _take_turns(self) -> Iterator[bool]:
        """Yields to let the program take a step."""
        on = self._schedule.on
        for turn in self._schedule.turns:
            if self._installation and turn.on != on:
                if self._report.cannot_switch:
                    return
                self._installation.switch(on=(on := turn.on))
            yield from (True for _ in range(turn.untimed))
            if turn.timed:
                stopwatch = Stopwatch()
                yield from (True for _ in range(turn.timed))
                elapsed_ms, peak_bytes = stopwatch.read()
                self._report.turns.append(TimedTurn(on, elapsed_ms / turn.timed, peak_bytes))
            self._write()
        if self._recorder:
            self._report.device_time = yield from profile_a_step(self._options["device"] == "cuda")

    def _write(self) -> None:
        if self._installation:
            self._installation.settle()
            self._report.calls = dict(self._installation.counts.totals)
        draft = self._path.with_suffix(".draft")
        try:
            draft.write_bytes(msgspec.json.encode(self._report))
            draft.replace(self._path)
        except OSError as error:
            warn(f"cannot write in {self._folder}: {error.strerror}", "These steps are not measured")
