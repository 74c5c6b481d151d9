"""A NaN or infinity makes non-finite only the results that depend on it."""

import pytest
from msgspec.structs import replace

from pretune.ops import planner, rewrites
from pretune.schema.conv import Conv
from pretune.schema.plan import Composite, CudnnPlan, Inner, KernelPlan, NumpyPlan
from pretune.schema.problem import describe_problem
from pretune.schema.record import Policy
from pretune.schema.serving import serving
from tests.support import arrays, oracle, records
from tests.support.tuning import profiler_on

STEM = Conv(dtype="bf16", input=(2, 3, 32, 32), weight=(16, 3, 7, 7), stride=2, layout="channels_last")
GROUPED = Conv(dtype="f16", input=(2, 32, 9, 9), weight=(32, 4, 3, 3), groups=8, padding=1, layout="channels_last")
PADDED_WITH_ZEROS = [
    STEM,
    replace(STEM, padding=3, bias=True, layout="channels_first"),
    replace(STEM, direction="backward_data", padding=3),
    replace(STEM, direction="backward_filter"),  # no window reads the last row
    GROUPED,
    replace(GROUPED, direction="backward_data"),
    replace(GROUPED, bias=True, residual="after_activation", activation="leaky_relu", negative_slope=0.1),
]


@pytest.mark.parametrize("device", arrays.DEVICES)
@pytest.mark.parametrize("problem", PADDED_WITH_ZEROS, ids=describe_problem)
def test_rewrites_that_add_zeros_repair_what_those_spoil(device, problem):
    backend, inputs = profiler_on(device).backend, oracle.random_inputs(problem)
    offered = [each for each in rewrites.variants(problem) if each[0] in ("space_to_depth", "merge_groups")]
    assert offered
    for name, chosen in offered:
        inner = rewrites.recipe(name, chosen, problem).inner_problems
        parts = (Inner(each, next(planner.defaults(backend, each, Policy())).plan) for each in inner)
        built = planner.build(backend, problem, Composite(name, chosen, tuple(parts)))
        oracle.check_contained(problem, inputs, lambda given, built=built: arrays.launch(device, problem, built, given))


@pytest.mark.parametrize(
    ("plan", "is_served"),
    [
        (NumpyPlan("taps"), True),
        (KernelPlan("depthwise"), True),
        (KernelPlan("thin_filter"), False),
        (CudnnPlan(7), False),
        (Composite("layout", (), (Inner(STEM, Composite("merge_groups", (), ())),)), False),
    ],
)
def test_a_stored_plan_of_a_kind_that_may_spread_waits_for_the_check(plan, is_served):
    record = records.tuned(STEM, plans=[plan]).record
    assert serving(record).plan is not None
    unchecked = replace(record, plans=(replace(record.best, contained=None),))
    assert (serving(unchecked).plan is not None) == is_served


@pytest.mark.parametrize(("gpu_gib", "limit_mib"), [(0, 256), (8, 256), (80, 1280)])
def test_the_default_workspace_limit_is_a_64th_of_the_gpu(gpu_gib, limit_mib):
    record = records.tuned(STEM).record
    record = replace(record, evidence=replace(record.evidence, memory_bytes=gpu_gib << 30))
    assert serving(record).limit == limit_mib << 20


def test_a_plan_that_rounds_partial_sums_is_not_served():
    record = records.tuned(STEM, plans=["fast", "exact"]).record
    record = replace(record, plans=(replace(record.best, full_precision=False), record.plans[1]))
    assert serving(record).plan.plan == NumpyPlan("exact")
