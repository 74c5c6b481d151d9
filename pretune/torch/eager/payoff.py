"""Whether overriding an operator pays, from a sample of its calls."""

import time
from collections.abc import Callable
from statistics import median

# Host time that the override adds to a call, as a share of the time that the call takes in it.
_ADDED, _ADDED_BY_A_REPLAY = 0.4, 0.1
# The host's time is also lost in calls that find the GPU busy, if it runs dry later in the step.
_IDLE_WEIGHT = 4
_LATELY = 32  # samples


def gain_us(
    saved_us: float, served: int, passed: int, idle_share: float, call_us: float = 40.0, replayed_share: float = 0.0
) -> float:
    """GPU time counts while the GPU is what the program waits for, and host time while the GPU stands idle."""
    added_us = (served + passed) * call_us * (replayed_share * _ADDED_BY_A_REPLAY + (1 - replayed_share) * _ADDED)
    return saved_us * (1 - idle_share) - added_us * idle_share * _IDLE_WEIGHT


class SharedSamples:
    """What the operators of a process see together: time that one adds delays the kernels of all."""

    def __init__(self, replays: Callable[[], tuple[int, int]] = lambda: (0, 0)) -> None:
        self.replays = replays  # launches replayed, and recordings made, so far
        self.samples = self.idle = 0
        self.host_weight = 0.0  # the share of the host's time that the program has lately waited for
        self._lately_idle = 0.0

    def add(self, *, idle: bool) -> None:
        self.samples, self.idle = self.samples + 1, self.idle + idle
        self._lately_idle += (idle - self._lately_idle) / min(self.samples, _LATELY)
        self.host_weight = min(1.0, _IDLE_WEIGHT * self._lately_idle)


class Window:
    """One operator's samples since it was last judged."""

    def __init__(self, shared: SharedSamples) -> None:
        self._shared, self._before = shared, (shared.samples, shared.idle)
        self._recorded = shared.replays()[1]
        self._calls_us: list[float] = []
        self._replayed = 0

    def __len__(self) -> int:
        return len(self._calls_us)

    def add(self, call_us: float, *, idle: bool, replayed: bool) -> None:
        self._calls_us.append(call_us)
        self._replayed += replayed
        self._shared.add(idle=idle)

    @property
    def idle_share(self) -> float:
        return (self._shared.idle - self._before[1]) / max(1, self._shared.samples - self._before[0])

    @property
    def saw_recording(self) -> bool:
        return self._shared.replays()[1] > self._recorded

    def gain_us(self, saved_us: float, served: int, passed: int) -> float:
        return gain_us(saved_us, served, passed, self.idle_share, median(self._calls_us), self._replayed / len(self))


class Ledger:
    """What one operator's override costs and spares beside the calls themselves."""

    def __init__(self, shared: SharedSamples) -> None:
        self._shared = shared
        self.credit_us = 0.0  # the builds that PyTorch has been spared, less the host's time that was lost since
        self.begin()

    def begin(self) -> None:
        """The time that the next window is judged on."""
        self.finding_us = 0.0  # the host's time for new sizes in ranges
        self._began = time.perf_counter()

    def gain_us(self, window: Window, served: int, passed: int, saved_us: float, baseline_us: float) -> float:
        """`baseline_us` is what PyTorch's kernels would have taken for the calls that were served."""
        sampled_us = window.gain_us(saved_us - self.finding_us * self._shared.host_weight, served, passed)
        # However idle the GPU is found, as after each wait for a result, PyTorch's kernels may outlast all this time.
        sure_us = baseline_us - (time.perf_counter() - self._began) * 1e6
        return max(sampled_us, sure_us) if sure_us > 0 else sampled_us

    def charge(self, gain_us: float, calls: int) -> float:
        """Take a loss from the credit. Returns for how many more such calls that lasts, if it is running out."""
        self.credit_us = max(0.0, self.credit_us + min(0.0, gain_us))
        return calls * self.credit_us / -gain_us if gain_us < 0 < self.credit_us else float("inf")
