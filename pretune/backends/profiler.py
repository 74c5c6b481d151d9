"""What a search uses on a device: memory, a clock, and checks that use neither library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from pretune.backends.interface import Backend
from pretune.backends.steps import Access
from pretune.schema.tensor import Operand, Shape

Array = NDArray[Any]
Launch = Callable[[], None]

MOST_SUSPECTS = 4096


class Contraction(NamedTuple):
    """For each point of the `kept` loops, the sum over the `summed` loops of the product of the factors."""

    kept: Shape
    summed: Shape
    factors: tuple[Access, ...]
    exponential: bool = False  # each term is e to the power of that product


class Profiler(ABC):
    backend: Backend
    stream: int = 0
    pytorch: str | None = None  # its version, if its calls are the baseline
    pytorch_device = "cpu"
    cache_bytes = 0  # of the last level, where timing reckons with it
    time_scale: float  # the share of an effort's time that a search on this device takes
    reference_terms: int  # how many products a sampled reference may cost

    @abstractmethod
    def require_memory(self, nbytes: int) -> None:
        """Raise Untunable if the device is too small for this much, or MemoryShort if others hold its memory."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Memory aligned to 256 bytes. Raises MemoryError."""

    @abstractmethod
    def free(self, pointer: int) -> None: ...

    @abstractmethod
    def poison(self, pointer: int, nbytes: int) -> None:
        """Set every bit, which is NaN in each floating-point type."""

    @abstractmethod
    def fill(self, pointer: int, operand: Operand, values: Array) -> None:
        """Give each element one of `values`, picked at random but the same each time. Gaps stay as they are."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def digest(self, pointer: int, nbytes: int) -> int:
        """A checksum of a multiple of 16 bytes."""

    @abstractmethod
    def gather(self, pointer: int, dtype: str, offsets: Array) -> Array:
        """The elements at these offsets, as float64."""

    @abstractmethod
    def contract(self, contraction: Contraction, pointers: Mapping[str, int], points: Array) -> tuple[Array, Array]:
        """In float64, the sum at each row-major point, and the root of the sum of its terms' squares."""

    @abstractmethod
    def suspects(
        self, pointer: int, other: int, operand: Operand, absolute: float, relative: float, most: int = MOST_SUSPECTS
    ) -> Array:
        """The offsets of up to `most` elements that are not finite, or not this close to the other tensor's."""

    @abstractmethod
    def time_us(self, launch: Launch, samples: int, repeats: int = 1, *, flush: bool = False) -> list[float]:
        """Device time per launch, for each of `samples` runs of `repeats` launches."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the device. Raises DeviceLost."""

    def run_captured(self, launch: Launch) -> bool:
        """Run the launch from a CUDA graph, or return False if it cannot be captured."""
        launch()
        return True

    def require_quiet(self) -> None:  # noqa: B027
        """Raise DeviceBusy if timings taken now would not hold."""

    def device_properties(self) -> str | None:
        return None
