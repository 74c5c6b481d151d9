"""The profiler of the cpu target."""

import ctypes
import os
import time
import zlib
from collections.abc import Mapping
from math import prod

import numpy as np

from pretune.backends.interface import Backend
from pretune.backends.numpy.steps import flat_view, read, view
from pretune.backends.profiler import MOST_SUSPECTS, Array, Contraction, Launch, Profiler
from pretune.schema.tensor import Operand
from pretune.search.contract import Untunable

_WORKING_COPIES = 12  # NumPy works on widened copies and index arrays


class CpuProfiler(Profiler):
    time_scale = 0.1
    reference_terms = 1 << 20

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._memory: dict[int, Array] = {}

    def require_memory(self, nbytes: int) -> None:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if nbytes * _WORKING_COPIES > total:
            need = nbytes * _WORKING_COPIES >> 20
            raise Untunable(f"does not fit in memory: tuning needs {need} MiB and this machine has {total >> 20} MiB")

    def allocate(self, nbytes: int) -> int:
        memory = np.empty(nbytes + 256, np.uint8)
        pointer = memory.ctypes.data + -memory.ctypes.data % 256
        self._memory[pointer] = memory
        return pointer

    def free(self, pointer: int) -> None:
        del self._memory[pointer]

    def poison(self, pointer: int, nbytes: int) -> None:
        ctypes.memset(pointer, 0xFF, nbytes)

    def fill(self, pointer: int, operand: Operand, values: Array) -> None:
        view(pointer, operand)[...] = values[np.random.default_rng(0).integers(len(values), size=operand.shape)]

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def digest(self, pointer: int, nbytes: int) -> int:
        return zlib.crc32(flat_view(pointer, "u8", nbytes).data)

    def gather(self, pointer: int, dtype: str, offsets: Array) -> Array:
        return flat_view(pointer, dtype, int(offsets.max(initial=0)) + 1)[offsets].astype(np.float64)

    def contract(self, contraction: Contraction, pointers: Mapping[str, int], points: Array) -> tuple[Array, Array]:
        summed = [counter[None] for counter in np.indices(contraction.summed, sparse=True)]
        sums, norms = np.empty((2, len(points)))
        chunk = max(1, self.reference_terms // prod(contraction.summed))
        for start in range(0, len(points), chunk):
            some = slice(start, start + chunk)
            kept = [
                counter.reshape(-1, *[1] * len(summed)) for counter in np.unravel_index(points[some], contraction.kept)
            ]
            factors = (read(pointers[factor.buffer], factor, kept + summed) for factor in contraction.factors)
            terms = np.prod([factor.astype(np.float64).reshape(len(kept[0]), -1) for factor in factors], axis=0)
            terms = np.exp(terms) if contraction.exponential else terms
            sums[some], norms[some] = terms.sum(axis=1), np.linalg.norm(terms, axis=1)
        return sums, norms

    def suspects(
        self, pointer: int, other: int, operand: Operand, absolute: float, relative: float, most: int = MOST_SUSPECTS
    ) -> Array:
        with np.errstate(all="ignore"):
            ours, theirs = (view(start, operand).astype(np.float64) for start in (pointer, other))
            close = np.abs(ours - theirs) <= absolute + relative * np.abs(ours)
        offsets: Array = np.argwhere(~(close & np.isfinite(ours)))[:most] @ np.array(operand.strides)
        return offsets

    def time_us(self, launch: Launch, samples: int, repeats: int = 1, *, flush: bool = False) -> list[float]:
        times = []
        for _ in range(samples):
            start = time.perf_counter()
            for _ in range(repeats):
                launch()
            times.append((time.perf_counter() - start) * 1e6 / repeats)
        return times
