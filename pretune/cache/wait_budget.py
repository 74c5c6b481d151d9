"""How long a runtime may still wait for Redis."""

import os
import time
from collections.abc import Callable

BACKGROUND_TIMEOUT_S = 5.0  # for a thread that nobody waits on
LONGEST_SLICE_S = 0.02
_SHORTEST_SLICE_S = 0.002  # a shorter one would let a trickle live for ever on what its bytes earn back
_FAST_BYTES_PER_S = 20e6
_OVERLOADED_TASKS_PER_CORE = 8
_MAX_OVERLOADED_S = 3.0


class WaitBudget:
    """A time limit that is spent only by waiting for Redis.

    Time that this process spends waiting for a core, or for the interpreter's lock, is not the server's fault. So the
    limit is spent in slices, and one that is overslept costs that much less, down to a quarter. On an overloaded
    machine, which may be Redis's too, the first seconds cost nothing.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = self._left = seconds
        self._free_s = _MAX_OVERLOADED_S

    def wait(self, attempt: Callable[[float], bool]) -> None:
        """Call `attempt` with a timeout until it returns True, or raise TimeoutError."""
        while self._left > 0:
            step, start = max(min(self._left, self.seconds / 4, LONGEST_SLICE_S), _SHORTEST_SLICE_S), time.monotonic()
            done = attempt(step)
            elapsed = time.monotonic() - start
            if elapsed > _SHORTEST_SLICE_S and self._free_s > 0 and _is_overloaded():
                self._free_s -= elapsed
            else:
                self._left -= elapsed if elapsed <= step else max(2 * step - elapsed, step / 4)
            if done:
                return
        raise TimeoutError

    @property
    def spent_s(self) -> float:
        return self.seconds - self._left

    def received(self, size: int) -> None:
        """Bytes earn time back, so that a large reply that arrives fast is not cut off."""
        self._left = min(self.seconds, self._left + size / _FAST_BYTES_PER_S)


def _is_overloaded() -> bool:
    return os.getloadavg()[0] > _OVERLOADED_TASKS_PER_CORE * (os.cpu_count() or 1)
