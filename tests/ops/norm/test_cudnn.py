"""cuDNN's norms as plans."""

import pytest

from pretune import Norm
from pretune.ops import planner
from pretune.ops.table import open_backend
from pretune.schema.operation import PASSES
from pretune.schema.plan import CudnnNormPlan
from tests.support import arrays, memory_bound
from tests.support.tuning import profiler_on

IMAGES = {"input": (4, 32, 12, 12), "weight_dtype": "f32", "layout": "channels_last"}
KINDS = {"batch": IMAGES, "instance": IMAGES, "layer": {"input": (64, 768)}, "rms": {"input": (64, 768)}}


@pytest.mark.gpu
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_right_and_runs_from_its_stored_code(kind, direction):
    problem, backend = Norm(dtype="f16", kind=kind, direction=direction, **KINDS[kind]), profiler_on(0).backend
    plan, *_ = backend.library(problem, CudnnNormPlan).everything(problem)
    built, inputs = planner.build(backend, problem, plan), memory_bound.random_inputs(problem)
    for each in (built, planner.build(open_backend(0), problem, plan, built.code())):
        memory_bound.check(problem, inputs, arrays.launch(0, problem, each, inputs))
