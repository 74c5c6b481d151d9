"""Whether a GPU is being slowed by heat or by its power supply, as NVML tells."""

from contextlib import suppress
from typing import Any

import pynvml

# The ordinary power cap is left out: every long GEMM meets it, in production too.
_REASONS = {0x08: "hardware slowdown", 0x20: "too hot", 0x40: "far too hot", 0x80: "the power brake is on"}


class Throttling:
    """Where NVML does not answer, as in a MIG slice, nothing is ever reported."""

    def __init__(self, uuid: str) -> None:
        self._device: Any = None
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._device = pynvml.nvmlDeviceGetHandleByUUID(uuid)

    def reason(self) -> str:
        with suppress(pynvml.NVMLError):
            if self._device is not None:
                return describe(pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._device))
        return ""


def describe(reasons: int) -> str:
    return ", ".join(words for bit, words in _REASONS.items() if reasons & bit)
