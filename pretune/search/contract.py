"""What passes between a search and whoever supervises it. Importing this loads no CUDA library."""

from collections.abc import Callable

import msgspec

from pretune.schema.box import Box
from pretune.schema.errors import PretuneError
from pretune.schema.family import Span
from pretune.schema.record import Effort, Tuned


class SearchOptions(msgspec.Struct, frozen=True):
    effort: Effort = "standard"
    workspace_limit: int | None = None  # by default 1 GiB, or as much as the baseline takes
    barred: dict[str, str] = {}  # plan id, and the reason under which it counts as rejected: crashed, hung, banned
    earlier: Tuned | None = None  # its plans run again beside the new ones, and its effort stands if it is the higher
    family: Span | None = None  # only plans that may hold its ranges, under the ids that they would have there
    gaps: tuple[Box, ...] = ()  # the sizes of a span to tune, if not all


class Step(msgspec.Struct, frozen=True):
    """What the search does next. A crash before the next step, or silence past the deadline, is `candidate`'s fault."""

    candidate: str | None  # a plan id, or None for work that is no candidate's
    deadline_s: float


Watch = Callable[[Step], None]


class Untunable(PretuneError):
    """The problem itself is the cause: no plan runs it, or it does not fit in memory."""


class DeviceBusy(PretuneError):
    """Another process is using the GPU, or it is throttling. Nothing was measured; try again later."""


class MemoryShort(DeviceBusy):
    """The problem would fit the GPU, but too much of its memory is taken."""


class DeviceLost(PretuneError):
    """The CUDA context is broken. The last step's candidate is to blame, and only a fresh process can go on."""
