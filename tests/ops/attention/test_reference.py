"""Verification rejects each way in which a plan of attention can be wrong, in either pass."""

import numpy as np
import pytest
from msgspec.structs import replace

from pretune.ops import planner
from pretune.ops.attention.cpu import ALGORITHMS
from pretune.schema.plan import NumpyPlan
from pretune.search.measure.arena import Arena
from pretune.search.verify import Rejected, Verifier
from tests.support.arrays import DEVICES
from tests.support.attention import KINDS, attention
from tests.support.programs import need_module
from tests.support.tuning import profiler_on, search

FORWARD, BACKWARD = ALGORITHMS["scores"]
TRAINING, DROPPING = attention(training=True, kv_heads=2, head_dim=16), attention(dropout=0.2, head_dim=16)
MASKED = replace(TRAINING, mask="bool")


@pytest.fixture
def verify(monkeypatch):
    def run(problem, forward=FORWARD, backward=BACKWARD):
        monkeypatch.setitem(ALGORITHMS, "tested", (forward, backward))
        profiler = profiler_on("cpu")
        tested, witness = (planner.build(profiler.backend, problem, NumpyPlan(name)) for name in ("tested", "blocks"))
        with Arena(profiler, problem) as arena:
            verifier = Verifier(arena, lambda: [("witness", witness)])
            verifier.witness_for("tested")
            return verifier.verify("tested", tested)

    return run


def spoiled(function, place, damage):
    def run(*arguments):
        outputs = function(*arguments)
        damage(outputs[place])
        return outputs

    return run


def run_as(function, **changes):
    return lambda problem, *sources: function(replace(problem, **changes), *sources)


@pytest.mark.parametrize("name", ["y", "stats", "dq", "dk", "dv"])
def test_one_wrong_element_of_any_output_is_found_even_where_nothing_is_sampled(verify, name):
    def damage(values):
        values[17, 1, 101, ...].flat[0] += 1

    place, large = ["y", "stats", "dq", "dk", "dv"].index(name), replace(TRAINING, batch=40, q_len=130, causal=True)
    faulty = (
        {"forward": spoiled(FORWARD, place, damage)}
        if place < 2
        else {"backward": spoiled(BACKWARD, place - 2, damage)}
    )
    with pytest.raises(Rejected, match=f"wrong: {name if name != 'stats' else ''}"):
        verify(large, **faulty)


@pytest.mark.parametrize("change", [{"scale": 0.26}, {"causal": True}])
@pytest.mark.parametrize("name", ["forward", "backward"])
def test_a_pass_of_a_slightly_different_problem_is_wrong(verify, name, change):
    with pytest.raises(Rejected, match="wrong"):
        verify(TRAINING, **{name: run_as(FORWARD if name == "forward" else BACKWARD, **change)})


@pytest.mark.parametrize(("value", "reason"), [(np.nan, "unwritten"), (1e-3, "wrong")])
def test_a_row_that_is_all_masked_must_be_zeros(verify, value, reason):
    assert verify(MASKED, spoiled(FORWARD, 1, lambda stats: np.putmask(stats, stats < -1e30, np.inf))).repeatable
    with pytest.raises(Rejected, match=f"{reason}: y"):
        verify(MASKED, spoiled(FORWARD, 0, lambda y: np.putmask(y, y == 0, value)))


def test_dropout_must_drop_its_share_and_the_same_weights_in_both_passes(verify):
    def reseeded(problem, q, k, v, seed, *rest):
        return BACKWARD(problem, q, k, v, seed + 1, *rest)

    def too_many(problem, *sources):
        y, stats = FORWARD(replace(problem, dropout=0.25), *sources)
        return y * 0.75 / 0.8, stats

    assert verify(DROPPING).repeatable
    with pytest.raises(Rejected, match="wrong: dq"):
        verify(DROPPING, backward=reseeded)
    with pytest.raises(Rejected, match="wrong"):
        verify(DROPPING, too_many, run_as(BACKWARD, dropout=0.25))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["padded with dropout", "windows", "cross", "single precision"])
def test_pytorchs_call_is_the_baseline_and_is_right(device, kind, monkeypatch):
    monkeypatch.setattr(profiler_on(device), "pytorch", str(need_module("torch").__version__))
    record = search(device, KINDS[kind], effort="quick").record
    print(record)
    assert record.baseline.source == "pytorch" and not record.baseline.wrong
    assert record.evidence.rejected.keys() <= {"unsupported"} and any(each.standalone for each in record.plans)
    assert (record.baseline.build_us > 0) == record.baseline.compiled
