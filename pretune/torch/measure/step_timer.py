"""Time a process's steps as `pretune compare` has scheduled them, and end it when they are taken."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import torch

from pretune.programs.handover import REPORT, Schedule, StepReport, TimedTurn
from pretune.torch.eager.installation import Installation
from pretune.torch.eager.router import warn
from pretune.torch.eager.threads import has_one_caller
from pretune.torch.measure.steps import MarkerCall, end_program
from pretune.torch.measure.stopwatch import Stopwatch, when_idle

# The first run ends after any of these steps and seconds. A third of its steps is the later runs' warm-up.
SURVEY = ((60, 6.0), (24, 30.0), (6, 120.0))


class StepTimer:
    def __init__(self, folder: Path, schedule: Schedule, current: Callable[[], Installation | None]) -> None:
        self._folder, self._schedule, self._current = folder, schedule, current
        self._installation = current()
        self._imported, self._first_ended = time.perf_counter(), 0.0
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._report, self._turns = StepReport(), self._take_turns()
        self._path = self._folder / f"{os.getpid()}-{os.urandom(4).hex()}{REPORT}"

    def on_step(self, step: MarkerCall) -> None:
        report, marker, wanted = self._report, step.marker, self._schedule.markers
        if not marker.finished or not (marker.name in wanted if wanted else marker is step.leader):
            return
        if marker.name != report.marker:
            if wanted and report.marker:
                return
            self._first_ended = when_idle()
            report.first_step_ms = (self._first_ended - (step.began or self._imported)) * 1e3
            report.start_up_ms = (self._first_ended - self._imported) * 1e3
            report.is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
        report.marker, report.steps = marker.name, marker.finished
        self._find_obstacles(step)
        if report.cannot_compare or not (next(self._turns, False) if wanted else self._survey(step)):
            self._write()
            end_program(self._folder)

    def _survey(self, step: MarkerCall) -> bool:
        """Whether to go on."""
        assert self._installation
        self._installation.settle()
        self._report.calls = dict(self._installation.counts.totals)
        self._write()
        if self._report.is_rank:  # all must leave at the same step, whatever their clocks say
            return self._report.steps < SURVEY[0][0] or not step.is_sure
        elapsed_s = time.perf_counter() - self._first_ended
        return not (any(self._report.steps >= steps and elapsed_s >= s for steps, s in SURVEY) and step.is_sure)

    def _take_turns(self) -> Iterator[bool]:
        """Yields to let the program take a step."""
        on = self._schedule.on
        for turn in self._schedule.turns:
            self._write()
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

    def _find_obstacles(self, step: MarkerCall) -> None:
        if self._current() is not self._installation:
            self._report.cannot_compare = "the program turns pretune on or off itself"
        elif self._schedule.on and not self._installation:
            self._report.cannot_compare = "PRETUNE_DISABLE is set, or this PyTorch cannot be served on this device"
        if step.replays_graphs:
            self._report.cannot_switch = "the program's CUDA graphs keep the kernels that they were captured with"
        elif threading.current_thread() is not threading.main_thread() or not has_one_caller():
            self._report.cannot_switch = "several threads run PyTorch"
        elif self._report.is_rank and torch.distributed.get_world_size() > 1:
            self._report.cannot_switch = "the program has several ranks"

    def _write(self) -> None:
        draft = self._path.with_suffix(".draft")
        try:
            draft.write_bytes(msgspec.json.encode(self._report))
            draft.replace(self._path)
        except OSError as error:
            warn(f"cannot write in {self._folder}: {error.strerror}", "These steps are not measured")
