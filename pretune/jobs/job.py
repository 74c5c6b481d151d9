"""A job, the states and failures that it can have, and the message that wakes a worker for it."""

from typing import Literal, NamedTuple, get_args

import msgspec
from msgspec.structs import replace

from pretune.schema.box import Box
from pretune.schema.family import Span
from pretune.schema.problem import Problem
from pretune.schema.record import DEFAULT_SEARCH_WORKSPACE_LIMIT, Effort

Priority = Literal["urgent", "normal", "bulk"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)  # first served first

# A closed list, because each is a label in the metrics.
Reason = Literal["untunable", "error", "crashed", "lost", "damaged", "newer"]
REASONS: tuple[Reason, ...] = get_args(Reason)

MAX_TRIES = 3  # as in jobs.lua
MAX_WORKSPACE_LIMIT = 1 << 40
MAX_DETAIL_CHARACTERS = 4000
SECONDS_BUCKETS = (0.5, 1, 2, 4, 8, 16, 32, 64, 128, 256)


class Spec(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a producer asks for. Effort is kept beside it, because a later submit may raise that."""

    problem: Problem
    workspace_limit: int = DEFAULT_SEARCH_WORKSPACE_LIMIT
    limit_is_default: bool = False  # the user set none, so a plan may also take as much as the baseline
    calls: float = 0  # which its record keeps
    force: bool = False  # tune it even if it has a record

    @property
    def limit(self) -> int | None:
        return None if self.limit_is_default else self.workspace_limit

    def over(self, sizes: bytes | None) -> "Spec":
        """With the first of the ranges that a family's job lists."""
        if not (isinstance(self.problem, Span) and sizes):
            return self
        ends = tuple(abs(int(size)) for size in sizes.partition(b";")[0].split())
        return replace(self, problem=self.problem.family.over(Box(ends[: len(ends) // 2], ends[len(ends) // 2 :])))


def sizes_text(problem: Problem | None) -> bytes:
    """A range as a job lists it: its least sizes, negated, then its greatest. It is empty for any other problem."""
    low, high = problem.box if isinstance(problem, Span) else ((), ())
    return b" ".join(b"%d" % size for size in (*(-size for size in low), *high))


class Wake(msgspec.Struct, frozen=True):
    """The Celery message: this target has a job waiting. The worker takes whichever is first in line."""

    target: str


class Claim(NamedTuple):
    """A job as its worker holds it."""

    key: str
    spec: bytes  # packed, and perhaps by another release
    effort: Effort
    barred: dict[str, str]
    waiting: int  # jobs that are still queued
    sizes: bytes = b""  # for a family, the range that is next


class Failure(NamedTuple):
    reason: Reason
    detail: str  # its first line stands alone; a traceback may follow

    @property
    def summary(self) -> str:
        return f"{self.reason}: " + self.detail.partition("\n")[0]


class DailyBudget(NamedTuple):
    """GPU time that a day's jobs may take. A job is charged `estimate_s` when queued, and its real time at the end."""

    daily_s: float
    estimate_s: float


def queue_name(target_id: str) -> str:
    """Of the Celery queue that wakes its workers."""
    return f"wake:{target_id}"
