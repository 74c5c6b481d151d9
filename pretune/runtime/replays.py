"""Launches that come again on the same addresses are recorded, and then cost the host one cheap call.

A caching allocator gives a loop the same addresses at every step. A recording holds addresses and no data, so it is
right for whatever tensors are there when it runs.
"""

import time
from collections.abc import Sequence
from typing import Any

from pretune.backends.interface import Backend, CapturedGraph, Executable
from pretune.schema.errors import PlanError

MOST_RECORDINGS = 1024
SIGHTINGS = 3  # a recording costs as much as several launches
REST = 20  # times as long as an attempt took, so that recording never takes much of the program's time
SWEEP_S = 30.0
_MOST_SIGHTED = 8192
_REFUSED = -(1 << 62)

Key = tuple[Any, ...]


class Replays:
    """One device's recordings. Its methods must not overlap."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._recordings: dict[Key, CapturedGraph] = {}
        self._sightings: dict[Key, int] = {}
        self._next_attempt = self._next_sweep = 0.0
        self.replayed = self.recorded = 0
        self.obstacle: str | None = None  # why the latest launch that was due to be recorded was not

    def __len__(self) -> int:
        return len(self._recordings)

    def launch(self, executable: Executable, pointers: Sequence[int], workspace: int, stream: int) -> None:
        key = (executable, workspace, *pointers)
        recording = self._recordings.get(key) or self._sight(key)
        if recording is None:
            executable.launch(pointers, workspace, stream)
        else:
            recording.launch(stream)
            recording.used = True
            self.replayed += 1

    def close(self) -> None:
        self._sightings.clear()
        while self._recordings:
            self._recordings.popitem()[1].close()

    def _sight(self, key: Key) -> CapturedGraph | None:
        if len(self._sightings) >= _MOST_SIGHTED:
            self._sightings.clear()
        sightings = self._sightings[key] = self._sightings.get(key, 0) + 1
        if sightings < SIGHTINGS or (began := time.monotonic()) < self._next_attempt:
            return None
        recording = self._record(key) if self._has_room(began) else None
        self._next_attempt = began + REST * (time.monotonic() - began)
        return recording

    def _record(self, key: Key) -> CapturedGraph | None:
        executable, workspace, *pointers = key
        self.obstacle = None
        try:
            recording = self._backend.record(executable, pointers, workspace)
        except MemoryError as error:
            self.obstacle = str(error)
            return None
        except PlanError:
            self._sightings[key] = _REFUSED
            return None
        if recording:
            del self._sightings[key]
            self._recordings[key] = recording
            self.recorded += 1
        return recording

    def _has_room(self, now: float) -> bool:
        """Only those unused for a while make way. A loop past the limit keeps what it has, and does not churn."""
        if len(self) >= MOST_RECORDINGS and now >= self._next_sweep:
            self._next_sweep = now + SWEEP_S
            for key, recording in list(self._recordings.items()):
                if not recording.used:
                    self._recordings.pop(key).close()
                recording.used = False
        return len(self) < MOST_RECORDINGS
