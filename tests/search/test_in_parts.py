"""A winner that takes too much memory is also tried on part of the problem at a time."""

import pytest
from msgspec.structs import replace

from pretune.backends import planner
from pretune.backends.numpy.algorithms import ALGORITHMS
from pretune.backends.rewrites.conv import split_batch, split_space
from pretune.schema.conv import Conv
from pretune.search import tuning
from tests.support import arrays, oracle
from tests.support.tuning import profiler_on, search

THIN = Conv(dtype="f32", input=(4, 3, 48, 16), weight=(8, 3, 3, 3), padding=1, layout="channels_last")


@pytest.mark.parametrize(("batch", "rewrite"), [(4, "split_batch"), (1, "split_space")])
def test_the_record_has_a_fast_plan_within_the_default_limit(batch, rewrite, slowed, monkeypatch):
    hates_three_channels = slowed(next(iter(ALGORITHMS["conv"].values())), 0.1, lambda problem: problem.input[1] == 3)
    problem, limit = replace(THIN, input=(batch, *THIN.input[1:])), batch * 10_000
    monkeypatch.setitem(ALGORITHMS, "conv", {"picky": hates_three_channels})
    monkeypatch.setattr(tuning.Space, "rewritten", only_padding(tuning.Space.rewritten))
    monkeypatch.setattr(tuning, "DEFAULT_WORKSPACE_LIMIT", limit)
    for module in (split_batch, split_space):
        monkeypatch.setattr(module, "MOST_SCRATCH", limit)
    fitting = next(each for each in search("cpu", problem).record.plans if each.workspace_bytes <= limit)
    assert (fitting.plan.rewrite, fitting.plan.inner[0].plan.rewrite) == (rewrite, "pad_channels")
    inputs, built = oracle.random_inputs(problem), planner.build(profiler_on("cpu").backend, problem, fitting.plan)
    oracle.check(problem, inputs, arrays.launch("cpu", problem, built, inputs))


def only_padding(rewritten):
    return lambda *arguments: (plan for plan in rewritten(*arguments) if plan.rewrite == "pad_channels")
