"""A made-up fleet for tests of `report` and `explain`: two GPU targets, with figures that are easy to add up."""

import json

from pretune import settings
from pretune.cache.library import open_store
from pretune.schema.conv import Conv
from pretune.schema.gemm import Gemm
from pretune.schema.plan import Composite, CublasLtPlan, CudnnPlan, Inner
from pretune.schema.problem import problem_fields
from pretune.schema.target import Ceilings, Target, TargetInfo
from tests.support.records import H200, H200_UPGRADED, tuned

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


def write_entries(path):
    lines = (problem_fields(problem) | {"name": name, "count": count} for problem, name, count in ENTRIES)
    path.write_text("\n".join(map(json.dumps, lines)))
    return path
