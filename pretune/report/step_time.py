"""Where the GPU's time in a step goes, by what tuning has done for each part."""

import msgspec

from pretune.cache.reading import PlanReader
from pretune.jobs.needs import serves_pytorch
from pretune.producer.estimate import Estimator
from pretune.programs.handover import DeviceTime
from pretune.schema.problem import ALTERNATIVE
from pretune.schema.record import Record
from pretune.schema.serving import serving
from pretune.workloads import Workload


class Part(msgspec.Struct):
    problems: int = 0
    ms: float = 0.0  # without pretune


class StepTime(msgspec.Struct):
    made_faster: Part
    at_limit: Part  # no plan beats PyTorch
    not_tuned: Part
    not_covered_ms: float | None  # in operators that pretune does not tune; None if no step was profiled
    saved_ms: float


def step_time(plans: PlanReader, target_id: str, workload: Workload, profiled: DeviceTime | None) -> StepTime:
    """The profiler's time for the covered operators is shared out by the problems' stored or estimated times."""
    faster, at_limit, not_tuned, saved_ms = Part(), Part(), Part(), 0.0
    estimator, calls = Estimator.of(plans, target_id), workload.calls
    calls |= {item.problem: 0 for item in workload.items if item.name == ALTERNATIVE}
    for problem, found in zip(calls, plans.answers(target_id, list(calls)), strict=True):
        if isinstance(found, Record) and serves_pytorch(found):
            served = serving(found)
            part, call_us = faster if served.plan else at_limit, served.baseline.time_us
            saved_ms += calls[problem] * served.saved_us / 1e3
        else:
            part, call_us = not_tuned, estimator.likely_and_least_us(problem)[0]
        part.problems += 1
        part.ms += calls[problem] * call_us / 1e3
    if profiled is None:
        return StepTime(faster, at_limit, not_tuned, None, saved_ms)
    scale = profiled.covered_ms / (faster.ms + at_limit.ms + not_tuned.ms or 1)
    for part in (faster, at_limit, not_tuned):
        part.ms *= scale
    return StepTime(faster, at_limit, not_tuned, profiled.whole_ms - profiled.covered_ms, saved_ms * scale)
