"""Whether a new size in a range is worth the host's time for finding and building its plan. It knows no PyTorch."""

from collections.abc import Hashable
from dataclasses import dataclass

from pretune.schema.bounded import Recent
from pretune.schema.family import MOST_FAMILIES

LOOKUPS_TO_JUDGE = 2  # a family's first lookup also loads its record and code
LOOK_AGAIN_EVERY = 32  # new sizes, since another part of the range may save more
_LEAST_SAVED_US = 5.0  # so that a size that keeps coming is looked up at last: it may have an exact record
_MOST_PUT_OFF = 4096
_RISE = 1.1  # a lookup that is slower than this many times the last one met a pause that was not its own


@dataclass(slots=True)
class _Lookups:
    """What a family's latest ones took and found."""

    count: int = 0
    host_us: float = float("inf")
    saved_us_per_element: float = 0.0  # by one call
    credit_us: float = 0.0  # for lookups that do not wait


class NewSizes:
    """A size is put off until its calls have forgone as much GPU time as its lookup would cost the program."""

    def __init__(self, *, loaded_elsewhere: bool = False) -> None:
        """`loaded_elsewhere`: another thread makes each family's first lookup, which is never noted here."""
        self._unnoted = int(loaded_elsewhere)
        self._families = Recent[Hashable, _Lookups](MOST_FAMILIES)
        self._calls = Recent[Hashable, list[int]](_MOST_PUT_OFF)

    def put_off(self, signature: Hashable, family: Hashable, elements: int, host_weight: float) -> int:
        """How many of this signature's calls, with this one, PyTorch has made for it. It is 0 if the lookup is due."""
        known = self._families.get(family)
        if known is None or known.count < LOOKUPS_TO_JUDGE:
            return 0
        calls = self._calls.get(signature) or [0]
        if (calls[0] + 1) * max(_LEAST_SAVED_US, known.saved_us_per_element * elements) >= known.host_us * host_weight:
            self._calls.discard(signature)
            return 0
        if not calls[0]:
            if known.credit_us >= known.host_us:
                known.credit_us -= known.host_us
                return 0
            known.credit_us += known.host_us / LOOK_AGAIN_EVERY
            self._calls.add(signature, calls)
        calls[0] += 1
        return calls[0]

    def note_first_call(self, family: Hashable, host_us: float) -> None:
        """PyTorch plans for a new size too, and may compile. Where that takes longer, a plan spares the program it."""
        if (known := self._families.get(family)) and known.saved_us_per_element:
            known.credit_us += max(0.0, host_us - known.host_us)

    def note_lookup(self, family: Hashable, elements: int, host_us: float, saved_us: float) -> bool:
        """Of a size that a range holds. Returns whether an earlier one was of this family."""
        known = self._families.add(family, _Lookups(self._unnoted))
        known.count, known.host_us = known.count + 1, min(host_us, _RISE * known.host_us)
        known.saved_us_per_element = max(0.0, saved_us) / elements
        return known.count > 1

    def net_host_us(self, family: Hashable) -> float:
        """What each further lookup adds. It is 0 until that is known, and while it spares PyTorch's slower planning."""
        known = self._families.get(family)
        return known.host_us if known and known.count >= LOOKUPS_TO_JUDGE and known.credit_us < known.host_us else 0.0

    def forget(self, family: Hashable) -> None:
        """Its next sizes are looked up."""
        self._families.discard(family)
