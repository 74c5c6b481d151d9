"""Measure a step with the overrides on and off."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from pretune.programs.differences import in_turn
from pretune.schema import fields
from pretune.schema.errors import PretuneError
from pretune.torch import control
from pretune.torch.measure.stopwatch import Stopwatch


@dataclass(frozen=True)
class Comparison:
    """Medians over the rounds. `noise` is how far a round's speedup typically is from `speedup`."""

    on_ms: float
    off_ms: float
    speedup: float
    noise: float
    on_peak_bytes: int
    off_peak_bytes: int

    def __str__(self) -> str:
        on, off = (
            f"{ms:.2f} ms, peak {peak >> 20} MiB"
            for ms, peak in ((self.on_ms, self.on_peak_bytes), (self.off_ms, self.off_peak_bytes))
        )
        return f"with pretune {on}; without {off}; speedup {self.speedup:.3f} +- {self.noise:.3f}"


def compare(step: Callable[[], object], *, rounds: int = 8, steps: int = 5, warmup: int = 20) -> Comparison:
    """Time `steps` calls of `step` each way, in turn, `rounds` times. `warmup` calls come first, in which operators
    that do not pay are handed back. It uses the options of `enable` if that was called, and resets PyTorch's peak
    memory statistics."""
    for name, value in (("rounds", rounds), ("steps", steps), ("warmup", warmup)):
        fields.whole(name, value)
    was_enabled = control.current is not None
    if not was_enabled:
        control.enable()
    installation = control.current
    if installation is None:
        raise PretuneError("there is nothing to compare: PRETUNE_DISABLE is set, or this PyTorch is not supported")
    taken: dict[bool, list[tuple[float, int]]] = {True: [], False: []}
    try:
        _measure(step, warmup)
        for on in in_turn(rounds):
            installation.switch(on=on)
            step()
            taken[on].append(_measure(step, steps))
    finally:
        installation.switch(on=True)
        if not was_enabled:
            control.disable()
    (on_ms, on_peaks), (off_ms, off_peaks) = (zip(*taken[on], strict=True) for on in (True, False))
    ratios = [off / on for off, on in zip(off_ms, on_ms, strict=True)]
    noise = median(abs(ratio - median(ratios)) for ratio in ratios)
    return Comparison(median(on_ms), median(off_ms), median(ratios), noise, max(on_peaks), max(off_peaks))


def _measure(step: Callable[[], object], steps: int) -> tuple[float, int]:
    stopwatch = Stopwatch()
    for _ in range(steps):
        step()
    elapsed_ms, peak_bytes = stopwatch.read()
    return elapsed_ms / steps, peak_bytes
