"""A problem's result on a target, and the policy that picks a plan from it."""

import re
from operator import mod
from typing import Annotated, Literal, get_args

import msgspec

from pretune.schema.box import Box
from pretune.schema.family import Span
from pretune.schema.plan import Plan, PyTorchPlan, may_spread
from pretune.schema.problem import Problem
from pretune.schema.tensor import Shape

Effort = Literal["quick", "standard", "exhaustive"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)  # lowest first

# Where the user sets no limit, these hold unless the baseline, or this share of the GPU's memory, is more.
DEFAULT_WORKSPACE_LIMIT = 256 << 20
DEFAULT_SEARCH_WORKSPACE_LIMIT = 1 << 30
_MEMORY_SHARE = 64

ANY_SIZE = 1 << 62

Microseconds = Annotated[float, msgspec.Meta(gt=1e-9, lt=1e12)]
Count = Annotated[int, msgspec.Meta(ge=0, le=ANY_SIZE)]


def default_workspace_limit(gpu_bytes: int, baseline_bytes: int = 0) -> int:
    return max(DEFAULT_WORKSPACE_LIMIT, gpu_bytes // _MEMORY_SHARE, baseline_bytes)


class Ranked(msgspec.Struct, frozen=True):
    """A verified plan with what was measured of it."""

    plan: Plan
    time_us: Microseconds
    flushed_us: Microseconds  # with L2 flushed before each launch
    workspace_bytes: Count
    deterministic: bool
    capturable: bool
    full_precision: bool  # partial sums are never rounded to the output's type
    compiled: bool = False  # building it compiles code, unless its attachment is at hand
    attachment: str | None = None  # the digest of its compiled form, which is stored apart
    contained: bool | None = None  # a NaN or infinity reaches only the results that depend on it; None if not checked

    @property
    def is_unchecked(self) -> bool:
        """It may spread NaN and infinity, and has to be verified again."""
        return self.contained is None and may_spread(self.plan)

    @property
    def is_faithful(self) -> bool:
        """Whether it may stand in for a baseline: it is no less exact, and makes nothing else non-finite."""
        return self.full_precision and self.contained is not False and not self.is_unchecked

    @property
    def standalone(self) -> bool:
        return not isinstance(self.plan, PyTorchPlan)


class Evidence(msgspec.Struct, frozen=True):
    effort: Effort
    tried: Count
    rejected: dict[str, Count]  # by reason
    seconds: Annotated[float, msgspec.Meta(ge=0, lt=1e12)]
    workspace_limit: Count
    driver: str
    tuner: str
    tuned_at: Annotated[int, msgspec.Meta(ge=0, lt=10**11)]  # Unix time, in seconds
    memory_bytes: Count = 0  # the GPU's, if it is known


class Baseline(msgspec.Struct, frozen=True):
    """What a program runs without pretune, timed in the same final as the plans.

    `source` is PyTorch's own call, or the library's first heuristic under no workspace limit. "heuristic" is never
    stored: it stands in for a record that has no baseline.
    """

    source: Literal["pytorch", "library", "heuristic"]
    version: str
    time_us: Microseconds
    flushed_us: Microseconds
    memory_bytes: Count = 0  # beyond its operands
    noise_us: Annotated[float, msgspec.Meta(ge=0, lt=1e12)] = 0.0  # of the best plan's lead, from round to round
    compiled: bool = False  # its first call compiles code
    wrong: bool = False  # verification proved it so
    build_us: Count = 0  # the host's time in that first call, where PyTorch made it
    no_call_in: str = ""  # the worker's version of PyTorch, if that had no call for the problem

    @property
    def pytorch_release(self) -> tuple[int, ...]:
        """Of the PyTorch that was timed, or found to have no call. It is empty if the worker had none."""
        return release_of(self.version if self.source == "pytorch" else self.no_call_in)


def release_of(version: str) -> tuple[int, ...]:
    """The numbers that order versions: 2.11.0+cu130 and 2.11.0a0 are both (2, 11, 0)."""
    return tuple(map(int, re.findall(r"[0-9]{1,9}", version)[:3]))


class Timing(msgspec.Struct, frozen=True, array_like=True):
    time_us: Microseconds
    flushed_us: Microseconds
    workspace_bytes: Count


class Sample(msgspec.Struct, frozen=True):
    """A size at which a range's plans were timed against the baseline."""

    sizes: Shape
    baseline: Baseline
    timings: dict[str, Timing]  # by plan id


class Range(msgspec.Struct, frozen=True):
    """Sizes of a family. With no plan the baseline runs. With no sample they are too large to tune."""

    low: Shape
    high: Shape
    multiples: tuple[Annotated[int, msgspec.Meta(ge=1)], ...]  # it holds only the sizes that are multiples of these
    effort: Effort
    plans: tuple[str, ...]  # ids among the record's plans, best first
    samples: tuple[Sample, ...]

    def __post_init__(self) -> None:
        shapes = (self.low, self.high, self.multiples, *(sample.sizes for sample in self.samples))
        if len(set(map(len, shapes))) > 1 or min(map(min, shapes)) < 1:
            raise ValueError("a range's sizes do not agree")
        if any(sample.timings.keys() != set(self.plans) for sample in self.samples):
            raise ValueError("a range's plans and timings do not agree")

    @property
    def box(self) -> Box:
        return Box(self.low, self.high)

    def holds(self, sizes: Shape) -> bool:
        return self.box.holds(sizes) and not any(map(mod, sizes, self.multiples))


class Record(msgspec.Struct, frozen=True):
    problem: Problem
    target: str
    heuristic: Plan  # what a `Runtime` runs on a miss
    heuristic_us: Microseconds
    heuristic_flushed_us: Microseconds
    plans: tuple[Ranked, ...]  # best first; only a family may have none
    evidence: Evidence
    heuristic_compiled: bool = False  # a miss compiles code at run time
    baseline: Baseline | None = None  # format 1 has none
    ranges: tuple[Range, ...] = ()  # if the problem is a family's; the first that holds a size has it
    attachment: str | None = None  # a family's: the digest of the compiled forms of all its plans
    calls: Annotated[float, msgspec.Meta(ge=0)] = 0  # in the workload that it was tuned for, if that is known

    def __post_init__(self) -> None:
        if not (self.ranges if isinstance(self.problem, Span) else self.plans):
            raise ValueError("it is empty")
        if any(not isinstance(self.problem, Span) or len(each.low) != len(self.problem.low) for each in self.ranges):
            raise ValueError("its ranges are not its family's")

    @property
    def attachments(self) -> set[str]:
        return set(filter(None, (self.attachment, *(ranked.attachment for ranked in self.plans))))

    @property
    def best(self) -> Ranked:
        return self.plans[0]


class Tuned(msgspec.Struct, frozen=True):
    """A record with the attachments that its plans name, by digest."""

    record: Record
    attachments: dict[str, bytes] = {}


class Policy(msgspec.Struct, frozen=True, cache_hash=True):
    """A runtime's limits. A flag that is set is demanded; one that is not is a matter of indifference."""

    workspace_limit: int | None = None
    deterministic: bool = False
    capturable: bool = False
    full_precision: bool = False
    standalone: bool = False  # it runs with no PyTorch

    def within(self, baseline: Baseline, gpu_bytes: int = 0) -> "Policy":
        """With a limit: its own, or else the default beside that baseline on a GPU of this much memory."""
        if self.workspace_limit is not None:
            return self
        return msgspec.structs.replace(self, workspace_limit=default_workspace_limit(gpu_bytes, baseline.memory_bytes))

    @property
    def most_bytes(self) -> int:
        """With no limit and no record, a plan takes what the library asks for, as it would under PyTorch."""
        return ANY_SIZE if self.workspace_limit is None else self.workspace_limit

    def admits(self, ranked: Ranked) -> bool:
        return (
            ranked.workspace_bytes <= self.most_bytes
            and ranked.deterministic >= self.deterministic
            and ranked.capturable >= self.capturable
            and ranked.full_precision >= self.full_precision
            and ranked.standalone >= self.standalone
        )
