"""Every attention plan computes its problem: both passes, with masks, dropout and any layout."""

import numpy as np
import pytest
from msgspec.structs import replace

from pretune import BadInput, Runtime
from pretune.ops import planner
from pretune.schema.errors import PlanError
from pretune.schema.plan import CudnnAttentionPlan, describe_plan
from pretune.search.measure.arena import Arena
from pretune.search.space import Space, engine_of
from pretune.search.verify import Rejected, Verifier
from tests.support import arrays
from tests.support.attention import KINDS, attention, check, random_attention, random_inputs
from tests.support.programs import need_module
from tests.support.tuning import profiler_on

on_each_device = pytest.mark.parametrize("device", arrays.DEVICES)


@pytest.fixture(autouse=True)
def oracle():
    need_module("torch")
    import torch  # noqa: F401 - and then its back ends are listed


def check_plans(device, problem, plans=None):
    """The first plan of each engine, against the search's reference and the tests' oracle. Returns those that ran."""
    profiler, inputs, failures = profiler_on(device), random_inputs(problem), []
    reaching = [plan for library in profiler.backend.libraries(problem) for plan in library.reaching(problem)]
    plans = (
        plans or {engine_of(it): it for it in [*Space(profiler.backend, 0).listed(problem)[::-1], *reaching]}.values()
    )
    built = {}
    for plan in plans:
        try:
            built[plan] = planner.build(profiler.backend, problem, plan)
        except PlanError as error:
            print(f"refused {describe_plan(plan)}: {error}")
    with Arena(profiler, problem) as arena:
        verifier = Verifier(arena, lambda: ((engine_of(plan), each) for plan, each in built.items()))
        for plan, executable in built.items():
            try:
                verifier.witness_for(engine_of(plan))
                print(describe_plan(plan), verifier.verify(engine_of(plan), executable))
                if not problem.dropout:
                    check(problem, inputs, arrays.launch(device, problem, executable, inputs))
            except (AssertionError, Rejected) as error:
                failures.append(f"{describe_plan(plan)}: {error}")
    assert built and not failures, "\n".join((str(problem), *failures))
    return list(built)


@on_each_device
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind(device, kind):
    ran = check_plans(device, KINDS[kind])
    if device != "cpu" and KINDS[kind].dtype in ("f16", "bf16"):
        assert {plan.name for plan in ran if isinstance(plan, CudnnAttentionPlan)} == {"exact", "ragged"}


@on_each_device
@pytest.mark.parametrize("first", range(0, 24, 4))
def test_random_problems(device, first):
    for seed in range(first, first + 4):
        check_plans(device, random_attention(seed))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fused qkv", "grouped causal", "padded with dropout", "decoding"])
def test_one_compiled_plan_runs_any_smaller_size(kind):
    problem = KINDS[kind]
    plan = CudnnAttentionPlan(capacity=(3, 1 if problem.q_len == 1 else 512, 512))
    for batch, length in ((3, 512), (2, 129), (2, 7)):
        sized = replace(problem, batch=batch, **{"kv_len" if problem.kv_len else "q_len": length})
        check_plans(0, sized, [plan])
    with pytest.raises(PlanError, match="larger than the plan's capacity"):
        planner.build(profiler_on(0).backend, replace(problem, batch=4), plan)


@on_each_device
@pytest.mark.parametrize("kind", ["plain", "grouped causal", "padded keys", "decoding", "odd heads"])
def test_on_arrays(device, kind):
    runtime, problem = Runtime(device=device), KINDS[kind]
    inputs = random_inputs(problem)
    given = {name: each.array for name, each in arrays.place(device, problem, inputs).items()}
    q, k, v = (given[name] for name in "qkv")
    options = {"causal": problem.causal, "scale": problem.scale}
    options |= {"mask": given["mask"].view(bool)} if "mask" in given else {}
    if problem.training:
        y, stats = runtime.attention(q, k, v, training=True, **options)
        outputs = (y, *runtime.attention_backward(given["dy"], q, k, v, y, stats, **options))
    else:
        outputs = (runtime.attention(q, k, v, **options),)
    check(problem, inputs, dict(zip(("y", "dq", "dk", "dv"), map(arrays.to_host, outputs), strict=False)))
    runtime.plan(problem)
    assert runtime.stats()["plans"] == 1


@on_each_device
def test_on_arrays_a_seed_decides_the_dropout_of_both_passes(device):
    runtime, problem = Runtime(device=device), attention(dtype="f16", dropout=0.5)
    inputs = random_inputs(problem)
    given = {name: each.array for name, each in arrays.place(device, problem, inputs).items()}
    q, k, v, dy, seed = (given[name] for name in ("q", "k", "v", "dy", "seed"))
    (y, stats), (again, _), (other, _) = (runtime.attention(q, k, v, dropout=0.5, seed=seed + n) for n in (0, 0, 1))
    assert (y == again).all() and (y != other).mean() > 0.9
    dv = runtime.attention_backward(dy, q, k, v, y, stats, dropout=0.5, seed=seed)[2]
    through_y, through_v = (
        np.einsum("bhld,bhle->bhde", *(arrays.to_host(each).astype(float) for each in pair))
        for pair in ((dy, y), (dv, v))
    )
    np.testing.assert_allclose(through_y, through_v, atol=0.03)


def test_on_arrays_an_impossible_call_names_its_fault():
    runtime, q = Runtime(device="cpu"), np.zeros((2, 4, 5, 8), np.float32)
    for arguments, options, message in [
        ((q, q[:, :3], q[:, :3]), {}, "'kv_heads': 3 does not divide heads, which is 4"),
        ((q[0], q[0], q[0]), {}, r"must be \[batch, heads, length, size\]"),
        ((q, q, q[:, :, :2]), {}, "v must have k's batch, heads and length"),
        ((q, q, q), {"mask": np.ones((3, 5), bool)}, "does not broadcast to the scores"),
        ((q, q, q), {"mask": np.ones((5, 5))}, "mask has dtype float64, and this call needs float32"),
        ((q, q, q), {"dropout": 0.1}, "dropout needs a seed"),
        ((q, q, q), {"casual": True}, "no option 'casual'"),
        ((q, q, None), {}, "v must be a CuPy or NumPy array"),
    ]:
        with pytest.raises(BadInput, match=message):
            runtime.attention(*arguments, **options)
    assert runtime.attention(q[..., ::2], q[..., ::2], q, mask=np.ones(5, bool)).shape == q.shape
