"""A made-up fleet for tests of `report` and `explain`: two GPU targets, with figures that are easy to add up."""

import json

from msgspec.structs import replace

from pretune import settings
from pretune.cache.library import open_store
from pretune.schema.conv import Conv
from pretune.schema.gemm import Gemm
from pretune.schema.plan import Composite, CublasLtPlan, CudnnPlan, Inner
from pretune.schema.pool import Pool
from pretune.schema.problem import problem_fields
from pretune.schema.record import Tuned
from pretune.schema.target import Ceilings, Target, TargetInfo
from tests.support.records import BASELINE, H200, H200_UPGRADED, gemm, tuned

HOSTILE = '=1+1 </script><img src=x onerror="document.title=1"> <!-- [bold]$style'
SQUARE = Gemm(dtype="f16", m=1000, n=1000, k=1000)
THIN = Gemm(dtype="f16", m=1, n=1000, k=1000)
FUSED = Conv(dtype="f16", input=(8, 64, 28, 28), weight=(64, 64, 3, 3), layout="channels_last", bias=True)
UNTUNED = Gemm(dtype="bf16", m=7, n=7, k=7)
UNFUSED = Composite("unfuse", (), (Inner(FUSED.plain(), CudnnPlan(5)),))
CEILINGS = Ceilings(1000.0, {"f16": 400.0})
ENTRIES = [(SQUARE, "square", 10), (THIN, HOSTILE, 100), (FUSED, "fused", 1), (UNTUNED, "untuned", 1000)]


def publish(target, results, ceilings=CEILINGS):
    """`results` holds each problem's plans and best time. Every heuristic takes 20 us."""
    with open_store(settings.load()) as store:
        store.add_target(TargetInfo(Target.parse(target), ceilings))
        for problem, plans, time_us in results:
            store.publish(tuned(problem, target, plans, time_us))


def fill_cache():
    algorithms = [CublasLtPlan(66, tile=20), CublasLtPlan(21)]
    publish(H200, [(SQUARE, algorithms, 10.0), (THIN, algorithms, 16.0), (FUSED, [UNFUSED, CudnnPlan(1)], 5.0)])
    publish(H200_UPGRADED, [(SQUARE, algorithms, 15.0), (THIN, algorithms, 16.1)])


def write_entries(path, entries=ENTRIES, steps_known=True):
    """Where the steps are known, the counts are those of ten."""
    lines = (
        problem_fields(problem) | {"name": name, "count": 10 * n} | ({"per_step": n} if steps_known else {})
        for problem, name, n in entries
    )
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def record_of(problem, *plans, baseline=BASELINE, heuristic_us=20.0):
    """Each plan is given by its time, and perhaps its workspace and its time with L2 flushed."""

    def ranked(place, time_us, workspace_bytes=0, flushed_us=None):
        times = {"time_us": time_us, "flushed_us": flushed_us or time_us + 1}
        return replace(record.best, plan=CudnnPlan(place), workspace_bytes=workspace_bytes, **times)

    record = tuned(problem, H200, [CudnnPlan(99)], baseline=baseline).record
    ranking = tuple(ranked(place, *plan) for place, plan in enumerate(plans))
    return replace(record, plans=ranking, heuristic_us=heuristic_us, heuristic_flushed_us=heuristic_us + 1)


POOL = Pool(dtype="f16", mode="average", input=(10, 100, 20, 20), window=(2, 2))  # moves 1 MB
CASES = {
    "slow heuristic": record_of(gemm(1), (10.0,), heuristic_us=2000.0),
    "noise": record_of(gemm(2), (19.9,)),
    "held": record_of(gemm(3), (2.0, (850 << 20) + 1), (16.0,)),
    "wrong": record_of(gemm(4), (25.0,), baseline=replace(BASELINE, source="library", version="", wrong=True)),
    "old": record_of(gemm(5), (10.0,), baseline=None, heuristic_us=1000.0),
    "pool": record_of(POOL, (5.0,)),
}


def publish_cases(path, names=CASES):
    """Stores those cases, and writes a workload in which a step calls each once."""
    with open_store(settings.load()) as store:
        store.add_target(TargetInfo(Target.parse(H200), CEILINGS))
        for name in names:
            store.publish(Tuned(CASES[name]))
    return write_entries(path, [(CASES[name].problem, name, 1) for name in names])
