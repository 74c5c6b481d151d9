"""Which of a record's plans is worth running in place of the baseline. Runtimes and every figure shown ask here."""

from typing import NamedTuple

from msgspec.structs import replace

from pretune.schema.plan import Composite
from pretune.schema.record import ANY_SIZE, DEFAULT_WORKSPACE_LIMIT, Baseline, Policy, Ranked, Record

LEAST_LEAD_US = 0.25  # a smaller lead does not hold at other addresses, or in another process
_LEAST_GAIN, _MOST_LOSS = 0.02, 0.01


class Serving(NamedTuple):
    baseline: Baseline
    plan: Ranked | None  # None where the baseline runs
    held_back: Ranked | None  # a clearly faster plan, which a workspace limit of its `workspace_bytes` would free
    limit: int  # on a plan's workspace

    @property
    def time_us(self) -> float:
        return (self.plan or self.baseline).time_us

    @property
    def saved_us(self) -> float:
        return self.baseline.time_us - self.time_us

    @property
    def speedup(self) -> float:
        return self.baseline.time_us / self.time_us


def serving(record: Record, policy: Policy | None = None) -> Serving:
    """With no policy, what a runtime with default options does."""
    policy, baseline = policy or Policy(), baseline_of(record)
    first = next(iter(admitted(record, policy)), None)
    plan = first if first and is_worth_serving(first, baseline) else None
    best = next(iter(admitted(record, replace(policy, workspace_limit=ANY_SIZE))), None)
    held = best and best is not first and lead_us(best, plan or baseline) > margin_us(baseline, plan)
    return Serving(baseline, plan, best if held else None, limited(record, policy).most_bytes)


def admitted(record: Record, policy: Policy) -> list[Ranked]:
    """The plans that the policy allows, best first. Only a `Runtime`'s own baseline need not be faithful."""
    own = record.heuristic if policy.standalone else None
    within = filter(limited(record, policy).admits, record.plans)
    return [ranked for ranked in within if ranked.is_faithful or ranked.plan == own]


def limited(record: Record, policy: Policy) -> Policy:
    return policy.within(baseline_of(record), record.evidence.memory_bytes)


def baseline_of(record: Record) -> Baseline:
    if record.baseline:
        return record.baseline
    # Format 1 held its heuristic to the default limit. PyTorch has none, and may well run a library plan past it.
    past_limit = (
        (ranked.time_us, ranked.flushed_us, ranked.workspace_bytes)
        for ranked in record.plans
        if ranked.workspace_bytes > DEFAULT_WORKSPACE_LIMIT and not isinstance(ranked.plan, Composite)
    )
    measures = min([(record.heuristic_us, record.heuristic_flushed_us, 0), *past_limit])
    return Baseline("heuristic", "", *measures, compiled=record.heuristic_compiled)


def unfused_baseline(plain: Record, spared_us: float, policy: Policy) -> Baseline:
    """What a fused plan has to beat in compiled code: the plain problem as it is served, and a kernel after it."""
    served = serving(plain, policy)
    runs = served.plan or served.baseline
    times = {"time_us": runs.time_us + spared_us, "flushed_us": runs.flushed_us + spared_us}
    return replace(served.baseline, compiled=False, wrong=False, **times)


def is_worth_serving(ranked: Ranked, baseline: Baseline) -> bool:
    if baseline.wrong:
        return True
    if baseline.compiled and (ranked.attachment or not ranked.compiled) and is_no_worse(ranked, baseline):
        return True
    margin = margin_us(baseline)
    return lead_us(ranked, baseline) > margin and baseline.flushed_us - ranked.flushed_us > -margin


def is_no_worse(ranked: Ranked, baseline: Baseline) -> bool:
    return lead_us(ranked, baseline) >= -_MOST_LOSS * baseline.time_us


def lead_us(ranked: Ranked, other: Ranked | Baseline) -> float:
    return other.time_us - ranked.time_us


def margin_us(baseline: Baseline, leader: Ranked | None = None) -> float:
    """The least lead that counts, over the baseline or over a plan that has beaten it."""
    return max(LEAST_LEAD_US, _LEAST_GAIN * (leader or baseline).time_us, 0 if leader else 2 * baseline.noise_us)
