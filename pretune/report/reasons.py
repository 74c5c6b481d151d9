"""In words: what a baseline is, why a plan is served or is not, and why candidates were rejected."""

from collections.abc import Mapping

from pretune.report.units import duration, size
from pretune.schema.record import Baseline, Ranked, Record
from pretune.schema.serving import Serving, is_worth_serving, lead_us, margin_us
from pretune.schema.tensor import ceil_div

_REJECTIONS = {
    "wrong": "gave wrong values",
    "unwritten": "left part of the output unwritten",
    "out_of_bounds": "wrote out of bounds",
    "input_changed": "changed an input",
    "spreads": "let a NaN or infinity reach results that do not depend on it",
    "inexact": "rounded partial sums to 16 bits",
    "launch_failed": "failed to launch",
    "unsupported": "could not be built for this problem",
    "workspace": "needed more workspace than the search allowed",
    "out_of_memory": "ran out of memory",
    "crashed": "crashed the device process",
    "hung": "did not finish in time",
    "banned": "had been banned",
}


def rejections(rejected: Mapping[str, int]) -> str:
    """The commonest first. A later release's reason is shown as it is."""
    commonest = sorted(rejected.items(), key=lambda reason: -reason[1])
    return ", ".join(f"{count:,} {_REJECTIONS.get(reason, reason)}" for reason, count in commonest) or "none"


def baseline_name(baseline: Baseline) -> str:
    names = {"pytorch": "PyTorch", "library": "the library's first choice", "heuristic": "the heuristic only"}
    return f"{names[baseline.source]} {baseline.version}".strip()


def describe_baseline(record: Record, baseline: Baseline) -> str:
    if record.baseline is None:
        stand_in = "the heuristic" if baseline.time_us == record.heuristic_us else "a library plan with more workspace"
        return f"not measured, so {stand_in} stands in for it. `pretune tune` completes the record"
    build = f", for {duration(baseline.build_us)}" * bool(baseline.build_us)
    facts = [duration(baseline.time_us), f"{duration(baseline.flushed_us)} with L2 flushed"]
    facts += [f"memory {size(baseline.memory_bytes)}", *[f"compiles at its first call{build}"] * baseline.compiled]
    wrong = ". Its result was proved wrong, so a verified plan is served even if it is slower" * baseline.wrong
    return f"{baseline_name(baseline)}: {', '.join(facts)}{wrong}"


def limit_for(workspace_bytes: int) -> str:
    """The least workspace limit, in whole MiB, that admits a plan with this need."""
    return f"{ceil_div(workspace_bytes, 1 << 20)}MiB"


def limit_option(workspace_bytes: int) -> str:
    """The option of `pretune run` that admits such a plan."""
    return f"--workspace-limit {limit_for(workspace_bytes)}"


def verdict(served: Serving, ranked: Ranked) -> str:
    """What a runtime with default options does with the plan, and why."""
    baseline = served.baseline
    if ranked is served.plan:
        if baseline.wrong:
            return "served, as the baseline is wrong"
        build = f" of {duration(baseline.build_us)} in each process" * bool(baseline.build_us)
        if lead_us(ranked, baseline) <= margin_us(baseline):
            return f"served, as it saves a compilation{build}"
        return f"served, and it saves a compilation{build}" if build else "served"
    if ranked.is_unchecked:
        return "not served until `pretune tune` has checked that it spreads no NaN"
    if not ranked.is_faithful:
        return f"not served: it {_REJECTIONS['spreads' if ranked.full_precision else 'inexact']}"
    limit = served.limit
    if ranked is served.held_back and is_worth_serving(ranked, baseline):
        return f"held back: it needs more than {size(limit)}, and `{limit_option(ranked.workspace_bytes)}` frees it"
    rival, name = (served.plan, "the served plan") if served.plan else (baseline, "the baseline")
    lead = lead_us(ranked, rival)
    if lead <= 0:
        return f"not served: no faster than {name}"
    if ranked.workspace_bytes > limit:
        return f"not served: it needs more than {size(limit)}"
    if ranked.flushed_us > rival.flushed_us and lead > margin_us(baseline, served.plan):
        return f"not served: faster with a warm L2, but slower than {name} with L2 flushed"
    if lead <= (margin := margin_us(baseline, served.plan)):
        return f"not served: it leads {name} by {duration(lead)}, and up to {duration(margin)} counts as noise"
    return "not served: in the final's rounds it did not steadily beat a plan that ranks above it"
