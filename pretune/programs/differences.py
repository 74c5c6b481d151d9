"""Times with and without pretune, and whether they differ by more than their noise."""

from collections.abc import Iterator, Sequence
from math import exp, log, sqrt
from statistics import geometric_mean, stdev, variance
from typing import Literal

import msgspec

# Student's t for 95%, by degrees of freedom. Between two entries the wider one holds.
_T = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 8: 2.31, 9: 2.26, 14: 2.14, 19: 2.09, 29: 2.05}


class Difference(msgspec.Struct, frozen=True):
    """Times are geometric means. `noise` is the speedup's 95% confidence interval, which takes two samples."""

    on_ms: float
    off_ms: float
    speedup: float
    noise: tuple[float, float] | None
    samples: int
    verdict: Literal["faster", "slower", "within the noise", "noise unknown"]


def in_turn(rounds: int) -> Iterator[bool]:
    """Off and on, then on and off, so that a drift favours neither."""
    for number in range(rounds):
        yield from (True, False) if number % 2 else (False, True)


def difference(on_ms: Sequence[float], off_ms: Sequence[float], *, paired: bool) -> Difference | None:
    """`paired` samples were taken side by side, so that what slowed both of a pair is no noise."""
    samples = min(len(on_ms), len(off_ms))
    if not samples:
        return None
    on_ms, off_ms = on_ms[:samples], off_ms[:samples]
    on, off = geometric_mean(on_ms), geometric_mean(off_ms)
    if samples == 1:
        return Difference(on, off, off / on, None, samples, "noise unknown")
    if paired:
        spread, freedom = stdev(log(b / a) for a, b in zip(on_ms, off_ms, strict=True)), samples - 1
    else:
        spread, freedom = sqrt(variance(map(log, on_ms)) + variance(map(log, off_ms))), 2 * samples - 2
    factor = exp(_T[max(known for known in _T if known <= freedom)] * spread / sqrt(samples))
    low, high = off / on / factor, off / on * factor
    if low <= 1 <= high:
        return Difference(on, off, off / on, (low, high), samples, "within the noise")
    return Difference(on, off, off / on, (low, high), samples, "faster" if on < off else "slower")
