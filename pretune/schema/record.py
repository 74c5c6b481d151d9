"""A problem's result on a target, and the policy that picks a plan from it."""

from typing import Annotated, Literal, get_args

import msgspec

from pretune.schema.plan import Plan
from pretune.schema.problem import Problem

Effort = Literal["quick", "standard", "exhaustive"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)  # lowest first

DEFAULT_WORKSPACE_LIMIT = 256 << 20
DEFAULT_SEARCH_WORKSPACE_LIMIT = 1 << 30

Microseconds = Annotated[float, msgspec.Meta(gt=0, lt=1e12)]


class Ranked(msgspec.Struct, frozen=True):
    """A verified plan with what was measured of it."""

    plan: Plan
    time_us: Microseconds
    flushed_us: Microseconds  # with L2 flushed before each launch
    workspace_bytes: Annotated[int, msgspec.Meta(ge=0)]
    deterministic: bool
    capturable: bool
    full_precision: bool  # partial sums are never rounded to the output's type
    compiled: bool = False  # building it compiles code, unless its attachment is at hand
    attachment: str | None = None  # the digest of its compiled form, which is stored apart


class Evidence(msgspec.Struct, frozen=True):
    effort: Effort
    tried: int
    rejected: dict[str, int]  # by reason
    seconds: float
    workspace_limit: int
    driver: str
    tuner: str
    tuned_at: int  # Unix time


class Record(msgspec.Struct, frozen=True):
    problem: Problem
    target: str
    heuristic: Plan  # the baseline: what a runtime runs on a miss
    heuristic_us: Microseconds
    heuristic_flushed_us: Microseconds
    plans: Annotated[tuple[Ranked, ...], msgspec.Meta(min_length=1)]  # best first
    evidence: Evidence
    heuristic_compiled: bool = False  # a miss compiles code at run time

    @property
    def best(self) -> Ranked:
        return self.plans[0]

    @property
    def speedup(self) -> float:
        return self.heuristic_us / self.best.time_us


class Tuned(msgspec.Struct, frozen=True):
    """A record with the attachments that its plans name, by digest."""

    record: Record
    attachments: dict[str, bytes] = {}


class Policy(msgspec.Struct, frozen=True, cache_hash=True):
    """A runtime's limits. A flag that is set is demanded; one that is not is a matter of indifference."""

    workspace_limit: int = DEFAULT_WORKSPACE_LIMIT
    deterministic: bool = False
    capturable: bool = False
    full_precision: bool = False

    def admits(self, ranked: Ranked) -> bool:
        return (
            ranked.workspace_bytes <= self.workspace_limit
            and ranked.deterministic >= self.deterministic
            and ranked.capturable >= self.capturable
            and ranked.full_precision >= self.full_precision
        )
