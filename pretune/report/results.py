"""One problem's result on one target, in the terms that reports and `explain` show."""

from typing import Literal

import msgspec

from pretune.cache.library import Miss, PlanReader
from pretune.report.ranges import RangeResult, averaged_record, range_of, range_results
from pretune.report.reasons import describe_baseline, limit_option, rejections, verdict
from pretune.schema.family import Span
from pretune.schema.plan import describe_plan, plan_id
from pretune.schema.problem import OPS, Problem, moved_bytes
from pretune.schema.ranges import FamilyRanges, RangedRecord
from pretune.schema.record import Baseline, Evidence, Record
from pretune.schema.serving import Serving, is_worth_serving, serving
from pretune.schema.target import Ceilings, Target, TargetInfo

Status = Literal["tuned", "untuned", "queued", "running", "failed", "damaged", "newer", "untrusted"]


class PlanResult(msgspec.Struct):
    id: str
    plan: str
    brief: str
    time_us: float
    flushed_us: float
    workspace_bytes: int
    traits: list[str]  # of deterministic, capturable, full_precision, compiled and heuristic
    verdict: str  # why it is served, or is not


class HeldBack(msgspec.Struct):
    """A clearly faster plan than what is served, which needs more than the default workspace limit."""

    plan_id: str
    plan: str
    time_us: float
    speedup: float
    workspace_bytes: int
    option: str  # the option of `pretune run` that admits it


class Roofline(msgspec.Struct):
    floor_us: float
    bound: Literal["compute", "memory"]
    fraction: float | None  # floor_us over the best time


class Result(msgspec.Struct):
    """The best plan is the one that ranks first. What is served is what a runtime with default options runs."""

    status: Status
    detail: str = ""  # why it failed or cannot be read
    best_us: float | None = None
    heuristic_us: float | None = None
    speedup: float | None = None  # baseline_us over served_us
    tflops: float | None = None  # of the best plan
    heuristic: str | None = None
    heuristic_flushed_us: float | None = None
    roofline: Roofline | None = None
    plans: list[PlanResult] = []
    evidence: Evidence | None = None
    rejections: str = ""  # the evidence's counts of rejected candidates, in words
    baseline: Baseline | None = None
    baseline_detail: str = ""
    baseline_us: float | None = None
    served_us: float | None = None  # the baseline's time where no plan is served
    served_plan_id: str | None = None
    rate: float | None = None  # at served_us
    rate_unit: str | None = None
    held_back: HeldBack | None = None
    ranges: list[RangeResult] = []  # all of a span's, or the one that serves a problem with no record of its own

    @property
    def is_tuned(self) -> bool:
        return self.status == "tuned"

    @property
    def served(self) -> PlanResult | None:
        return next((plan for plan in self.plans if plan.id == self.served_plan_id), None)

    @property
    def what_runs(self) -> str:
        if len(self.ranges) > 1:
            return f"{len(self.ranges)} ranges: {', '.join(dict.fromkeys(each.plan for each in self.ranges))}"
        return self.served.brief if self.served else "the baseline"

    @property
    def saved_us(self) -> float:
        return (self.baseline_us or 0.0) - (self.served_us or 0.0)

    @property
    def is_measured(self) -> bool:
        """Whether it was timed against what a program runs without pretune."""
        return self.baseline is not None and self.baseline.source != "heuristic"


def target_info(library: PlanReader, target_id: str) -> TargetInfo:
    known = (known.info for known in library.targets() if known.id == target_id)
    return next(known, TargetInfo(Target.parse(target_id)))


def result_of(problem: Problem, found: Record | Miss, ceilings: Ceilings | None) -> Result:
    if isinstance(found, Miss):
        status: Status = found.reason if found.reason in ("damaged", "newer", "untrusted") else "untuned"
        return Result(status, found.detail, roofline=_roofline(problem, ceilings, None))
    if isinstance(problem, Span):
        return _span_result(problem, found, ceilings)
    served = serving(found)
    best_us = found.best.time_us if found.plans else served.time_us
    plans = [
        PlanResult(
            plan_id(ranked.plan),
            describe_plan(ranked.plan),
            describe_plan(ranked.plan, brief=True),
            ranked.time_us,
            ranked.flushed_us,
            ranked.workspace_bytes,
            [trait for trait in ("deterministic", "capturable", "full_precision", "compiled") if getattr(ranked, trait)]
            + ["heuristic"] * (ranked.plan == found.heuristic),
            verdict(served, ranked),
        )
        for ranked in found.plans
    ]
    return Result(
        "tuned",
        best_us=best_us,
        heuristic_us=found.heuristic_us,
        speedup=served.speedup,
        tflops=problem.flops / best_us / 1e6,
        heuristic=describe_plan(found.heuristic),
        heuristic_flushed_us=found.heuristic_flushed_us,
        roofline=_roofline(problem, ceilings, best_us),
        plans=plans,
        evidence=found.evidence,
        rejections=rejections(found.evidence.rejected),
        baseline=served.baseline,
        baseline_detail=describe_baseline(found, served.baseline),
        baseline_us=served.baseline.time_us,
        served_us=served.time_us,
        served_plan_id=plan_id(served.plan.plan) if served.plan else None,
        rate=_rate(problem, served.time_us),
        rate_unit=OPS[problem.op].rate_unit,
        held_back=_held_back(served),
        ranges=[range_of(found)] if isinstance(found, RangedRecord) else [],
    )


def _span_result(span: Span, family: Record, ceilings: Ceilings | None) -> Result:
    """The baseline's time is that of the middle size. The speedup is that of all sizes together."""
    averaged = averaged_record(family, span)
    if averaged is None:
        return Result("failed", "untunable: its sizes do not fit in memory, or nothing runs them")
    result, speedup = result_of(span.typical, averaged, ceilings), FamilyRanges(family).speedup(span.box)
    result.ranges, result.speedup, result.served_us = (
        range_results(family, span.box),
        speedup,
        averaged.heuristic_us / speedup,
    )
    result.rate, result.served_plan_id = _rate(span, result.served_us), None
    for plan in result.plans[::-1]:
        if sizes := [each.sizes for each in result.ranges if each.plan_id == plan.id]:
            plan.verdict, result.served_plan_id = f"served for {'; '.join(sizes)}", plan.id
        elif not (result.held_back and result.held_back.plan_id == plan.id):
            plan.verdict = "not served by default: it is kept for other limits and demands"
    return result


def _rate(problem: Problem, time_us: float) -> float:
    per_us = {"TFLOP/s": problem.flops / 1e6, "GB/s": moved_bytes(problem) / 1e3}
    return per_us[OPS[problem.op].rate_unit] / time_us


def _held_back(served: Serving) -> HeldBack | None:
    held = served.held_back
    if held is None or not is_worth_serving(held, served.baseline):
        return None
    return HeldBack(
        plan_id(held.plan),
        describe_plan(held.plan, brief=True),
        held.time_us,
        served.baseline.time_us / held.time_us,
        held.workspace_bytes,
        limit_option(held.workspace_bytes),
    )


def _roofline(problem: Problem, ceilings: Ceilings | None, best_us: float | None) -> Roofline | None:
    if ceilings is None:
        return None
    traffic = moved_bytes(problem)
    floor_us = ceilings.floor_us(problem.dtype, problem.flops, traffic)
    memory_bound = floor_us == ceilings.floor_us(problem.dtype, 0, traffic)
    return Roofline(floor_us, "memory" if memory_bound else "compute", best_us and floor_us / best_us)
