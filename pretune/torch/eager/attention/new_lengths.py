"""When a call should avoid cuDNN, which builds a plan for each new size, and for how long. It knows no PyTorch."""

from collections.abc import Hashable
from typing import NamedTuple

from pretune.schema.bounded import Recent
from pretune.schema.tensor import Shape

FIXED_SIZES = 2  # a family may have this many, as training has with a last, smaller batch
RUN = 32  # lengths of a growing cache of keys that are taken as one
_MOST_FAMILIES = 1024
# On Hopper. A build, and what a call loses in another kernel: for its arithmetic, for its keys' bytes, and at least.
BUILD_US, _FLOPS_PER_LOST_US, _BYTES_PER_LOST_US, _LEAST_LOST_US = 200e3, 4e8, 1e7, 5.0
_SLIGHT_US = 20.0  # over the layers of one step, less than the host takes to find and build a plan


class AttentionSize(NamedTuple):
    q: Shape
    k: Shape
    training: bool
    kind: Hashable  # all else that tells families apart

    @property
    def family(self) -> tuple[Hashable, ...]:
        """It begins with the heads."""
        return (self.q[1], self.k[1], self.q[3], self.training), self.kind, self.q[2] == self.k[2]

    @property
    def lost_us(self) -> float:
        """By a call that goes without the best plan."""
        (batch, heads, q_len, size), (_, kv_heads, keys, _) = self.q, self.k
        flops = batch * heads * q_len * keys * size * (14 if self.training else 4)
        return max(_LEAST_LOST_US, flops / _FLOPS_PER_LOST_US, 4 * batch * kv_heads * keys * size / _BYTES_PER_LOST_US)

    @property
    def is_slight(self) -> bool:
        return self.lost_us < _SLIGHT_US

    @property
    def break_even_calls(self) -> int:
        """After this many calls, going without its own plan has cost as much as building that would."""
        return int(BUILD_US / self.lost_us)


class Visits:
    """Tells a family's sizes that come again from those that come for one step, in which each layer makes a call."""

    def __init__(self) -> None:
        self.lengths_return = False
        self._latest: object = None
        self._calls, self._step_calls = 0, float("inf")  # of the latest size in a row, and the fewest of any before

    def note_call(self, size: object) -> None:
        if size is not self._latest:
            self._step_calls = min(self._step_calls, self._calls or self._step_calls)
            self._latest, self._calls = size, 0
        self._calls += 1

    def has_come_before(self, calls: int) -> bool:
        """Of the latest size, with that many calls in all. Once one has, every size is taken to be such a one:
        avoiding cuDNN would only put its build off to a step at which PyTorch has none."""
        self.lengths_return |= calls > min(self._calls, self._step_calls)
        return self.lengths_return


class NewLengths:
    def __init__(self) -> None:
        self._visits = Recent[Hashable, Visits](_MOST_FAMILIES)
        self._sizes = Recent[Hashable, set[Hashable]](_MOST_FAMILIES)
        self._changing = Recent[Hashable, bool](_MOST_FAMILIES)
        self._latest = Recent[Hashable, list[int]](_MOST_FAMILIES)

    def visits_of(self, size: AttentionSize) -> Visits:
        return self._visits.add(size.family, Visits())

    def run_of(self, size: AttentionSize) -> Hashable | None:
        """Note a size. In decoding each comes for one step only. Where no plan could repay its lookup, this names the
        run of lengths that the size is in."""
        batch, kv_heads, keys, _ = size.k
        latest = self._latest.add(others := (size.q, batch, kv_heads, size.kind), [keys])
        grown, latest[0] = keys - latest[0], keys
        return (others, keys // RUN) if 0 < grown <= RUN and size.is_slight and not size.training else None

    def is_one_of_many(self, size: AttentionSize) -> bool:
        """Note a size. Once one family keeps changing, so do the others of those heads: prompts follow decoding."""
        heads, known = size.family[0], self._sizes.add(size.family, set())
        if (size.q, size.k) in known:
            return False
        if len(known) == FIXED_SIZES or self._changing.get(heads):
            return self._changing.add(heads, True)
        known.add((size.q, size.k))
        return False
