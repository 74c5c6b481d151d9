"""Sums over a workload's rows. They are per step where the steps are known, and else over the counted calls."""

from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean

import msgspec

from pretune.report.reasons import baseline_name, limit_option
from pretune.report.results import Result
from pretune.report.rows import Row
from pretune.schema.target import Ceilings, Target

NOISE = 0.03  # two targets' times that differ by less count as the same


class Gain(msgspec.Struct):
    """What is served against the baseline, over some tuned problems."""

    problems: int
    served: int  # of them, those that a plan serves
    baseline_us: float
    served_us: float
    saved_us: float
    speedup: float | None
    geomean_speedup: float | None
    largest_speedup: float | None


class HeldBackGain(msgspec.Struct):
    """What a larger workspace limit would add."""

    problems: int
    saved_us: float
    option: str


class Totals(Gain):
    """One target's figures. Times cover the tuned problems only."""

    target: str
    per_step: bool  # whether the sums are those of one step
    ceilings: Ceilings | None
    statuses: dict[str, int]
    heuristic_us: float
    best_us: float
    tuning_s: float
    calls: float
    tuned_calls: float
    flops: float
    tuned_flops: float
    baselines: dict[str, int]  # problems, by the name of their baseline
    wrong_baselines: int
    builds_saved_us: float  # compile time that stored plans save each process
    measured: Gain  # without the records that have no baseline
    held_back: HeldBackGain | None


class TargetComparison(msgspec.Struct):
    """What the second target serves against what the first does, over the problems that both have tuned."""

    differences: list[str]
    common: int
    first_us: float
    second_us: float
    slower: int
    faster: int
    missing: int  # tuned on the first only
    noise: float = NOISE


def totals_of(target_id: str, ceilings: Ceilings | None, rows: Sequence[Row], index: int = 0) -> Totals:
    """`index` says which of each row's results is this target's."""
    tuned_rows = [row for row in rows if row.results[index].is_tuned]
    tuned = [(row.calls, row.results[index]) for row in tuned_rows]
    baselines = [result.baseline for _, result in tuned if result.baseline]
    return Totals(
        **msgspec.structs.asdict(_gain(tuned)),
        target=target_id,
        per_step=any(row.per_step is not None for row in rows),
        ceilings=ceilings,
        statuses=dict(Counter(row.results[index].status for row in rows)),
        heuristic_us=sum(calls * (result.heuristic_us or 0.0) for calls, result in tuned),
        best_us=sum(calls * (result.best_us or 0.0) for calls, result in tuned),
        tuning_s=_tuning_s([result for _, result in tuned]),
        calls=sum(row.calls for row in rows),
        tuned_calls=sum(row.calls for row in tuned_rows),
        flops=sum(float(row.calls) * row.flops for row in rows),
        tuned_flops=sum(float(row.calls) * row.flops for row in tuned_rows),
        baselines=dict(Counter(map(baseline_name, baselines)).most_common()),
        wrong_baselines=sum(baseline.wrong for baseline in baselines),
        builds_saved_us=sum(each.baseline.build_us for _, each in tuned if each.baseline and each.served_plan_id),
        measured=_gain([(calls, result) for calls, result in tuned if result.is_measured]),
        held_back=_held_back_gain(tuned),
    )


def _tuning_s(results: Sequence[Result]) -> float:
    """A family counts once, however many sizes it serves."""
    searches = {each.ranges[0].family_key if each.ranges else index: each for index, each in enumerate(results)}
    return sum(each.evidence.seconds for each in searches.values() if each.evidence)


def _gain(tuned: Sequence[tuple[float, Result]]) -> Gain:
    baseline_us = sum(calls * (result.baseline_us or 0.0) for calls, result in tuned)
    served_us = sum(calls * (result.served_us or 0.0) for calls, result in tuned)
    speedups = [result.speedup for _, result in tuned if result.speedup]
    return Gain(
        len(tuned),
        sum(result.served_plan_id is not None for _, result in tuned),
        baseline_us,
        served_us,
        saved_us=baseline_us - served_us,
        speedup=baseline_us / served_us if served_us else None,
        geomean_speedup=geometric_mean(speedups) if speedups else None,
        largest_speedup=max(speedups, default=None),
    )


def _held_back_gain(tuned: Sequence[tuple[float, Result]]) -> HeldBackGain | None:
    held = [(calls, result.served_us or 0.0, result.held_back) for calls, result in tuned if result.held_back]
    if not held:
        return None
    # A limit that is set holds for every problem, so it must also admit those that are served without one.
    needs = [plan.workspace_bytes for _, result in tuned for plan in (result.served, result.held_back) if plan]
    saved_us = sum(calls * (served_us - plan.time_us) for calls, served_us, plan in held)
    return HeldBackGain(len(held), saved_us, limit_option(max(needs)))


def compare_targets(target_ids: Sequence[str], rows: Sequence[Row]) -> TargetComparison:
    times = [(row.calls, row.results[0].served_us, row.results[1].served_us) for row in rows]
    both = [(calls, first, second) for calls, first, second in times if first and second]
    return TargetComparison(
        Target.parse(target_ids[0]).differences(Target.parse(target_ids[1])),
        common=len(both),
        first_us=sum(calls * first for calls, first, _ in both),
        second_us=sum(calls * second for calls, _, second in both),
        slower=sum(second > first * (1 + NOISE) for _, first, second in both),
        faster=sum(first > second * (1 + NOISE) for _, first, second in both),
        missing=sum(bool(first and not second) for _, first, second in times),
    )
