"""One problem's result on one target, in the terms that reports and `explain` show."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from pretune.cache.library import Miss, PlanReader
from pretune.cache.reading import batches
from pretune.schema.plan import describe_plan, plan_id
from pretune.schema.problem import Problem, moved_bytes, problem_key
from pretune.schema.record import Evidence, Record
from pretune.schema.serving import serving
from pretune.schema.target import Ceilings, Target, TargetInfo

Status = Literal["tuned", "untuned", "queued", "running", "failed", "damaged", "newer"]


class PlanResult(msgspec.Struct):
    id: str
    plan: str
    brief: str
    time_us: float
    flushed_us: float
    workspace_bytes: int
    traits: list[str]  # of deterministic, capturable, full_precision, compiled and heuristic


class Roofline(msgspec.Struct):
    floor_us: float
    bound: Literal["compute", "memory"]
    fraction: float | None  # floor_us over the best time


class Result(msgspec.Struct):
    status: Status
    detail: str = ""  # why it failed or cannot be read
    best_us: float | None = None
    heuristic_us: float | None = None
    speedup: float | None = None
    tflops: float | None = None
    heuristic: str | None = None
    heuristic_flushed_us: float | None = None
    roofline: Roofline | None = None
    plans: list[PlanResult] = []
    evidence: Evidence | None = None


def target_info(library: PlanReader, target_id: str) -> TargetInfo:
    known = (known.info for known in library.targets() if known.id == target_id)
    return next(known, TargetInfo(Target.parse(target_id)))


def result_of(problem: Problem, found: Record | Miss, ceilings: Ceilings | None) -> Result:
    if isinstance(found, Miss):
        status: Status = found.reason if found.reason in ("damaged", "newer") else "untuned"
        return Result(status, found.detail, roofline=_roofline(problem, ceilings, None))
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
        )
        for ranked in found.plans
    ]
    return Result(
        "tuned",
        best_us=found.best.time_us,
        heuristic_us=found.heuristic_us,
        speedup=serving(found).speedup,
        tflops=problem.flops / found.best.time_us / 1e6,
        heuristic=describe_plan(found.heuristic),
        heuristic_flushed_us=found.heuristic_flushed_us,
        roofline=_roofline(problem, ceilings, found.best.time_us),
        plans=plans,
        evidence=found.evidence,
    )


def _roofline(problem: Problem, ceilings: Ceilings | None, best_us: float | None) -> Roofline | None:
    if ceilings is None:
        return None
    traffic = moved_bytes(problem)
    floor_us = ceilings.floor_us(problem.dtype, problem.flops, traffic)
    memory_bound = floor_us == ceilings.floor_us(problem.dtype, 0, traffic)
    return Roofline(floor_us, "memory" if memory_bound else "compute", best_us and floor_us / best_us)


def add_job_states(url: str | None, target_id: str, problems: Sequence[Problem], results: Sequence[Result]) -> None:
    """Tell which untuned problems are waiting or have failed. Only a fleet's Redis knows."""
    untuned = [(problem, result) for problem, result in zip(problems, results, strict=True) if not result.plans]
    if not url or not untuned:
        return
    from pretune.cache.connection import connect
    from pretune.jobs.store import JobStore

    with connect(url) as client:
        jobs = JobStore(client, target_id)
        for batch in batches(untuned):
            states = jobs.states([problem_key(problem) for problem, _ in batch])
            for (_, result), state in zip(batch, states, strict=True):
                if isinstance(state, str):
                    result.status = state
                elif state is not None:
                    result.status, result.detail = "failed", f"{state.reason}: {state.detail}"


def failed_problems(url: str | None, target_id: str) -> list[Problem]:
    if not url:
        return []
    from pretune.cache.connection import connect
    from pretune.jobs.store import JobStore

    with connect(url) as client:
        jobs = JobStore(client, target_id)
        return [spec.problem for keys in batches(jobs.keys("failed")) for spec in jobs.specs(keys) if spec]
