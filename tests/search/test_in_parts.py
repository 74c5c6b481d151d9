"""A winner that takes too much memory is also tried on part of the problem at a time."""

import pytest
from msgspec.structs import replace

from pretune.ops import planner
from pretune.ops.conv import cpu
from pretune.ops.conv.rewrites import split_batch, split_space
from pretune.schema import record
from pretune.schema.conv import Conv
from pretune.schema.ranges import FamilyRanges
from pretune.schema.record import Policy
from pretune.schema.serving import admitted
from pretune.search import tuning
from pretune.search.ranges import regions
from tests.support import arrays, oracle
from tests.support.ranges import span, tune_favouring
from tests.support.tuning import profiler_on, search

THIN = Conv(dtype="f32", input=(4, 3, 48, 16), weight=(8, 3, 3, 3), padding=1, layout="channels_last")


@pytest.fixture
def padding_wins_within(slowed, monkeypatch):
    def limit_to(limit):
        picky = slowed(next(iter(cpu.ALGORITHMS.values())), 0.1, lambda problem: problem.input[1] == 3)
        monkeypatch.setattr(cpu, "ALGORITHMS", {"picky": picky})
        monkeypatch.setattr(tuning.Space, "rewritten", only_padding(tuning.Space.rewritten))
        for module in (tuning, record):
            monkeypatch.setattr(module, "DEFAULT_WORKSPACE_LIMIT", limit)
        for module in (split_batch, split_space):
            monkeypatch.setattr(module, "MOST_SCRATCH", limit)

    return limit_to


@pytest.mark.parametrize(("batch", "rewrite"), [(4, "split_batch"), (1, "split_space")])
def test_the_record_has_a_fast_plan_within_the_default_limit(batch, rewrite, padding_wins_within):
    problem, limit = replace(THIN, input=(batch, *THIN.input[1:])), batch * 10_000
    padding_wins_within(limit)
    fitting = next(each for each in search("cpu", problem).record.plans if each.workspace_bytes <= limit)
    assert (fitting.plan.rewrite, fitting.plan.inner[0].plan.rewrite) == (rewrite, "pad_channels")
    inputs, built = oracle.random_inputs(problem), planner.build(profiler_on("cpu").backend, problem, fitting.plan)
    oracle.check(problem, inputs, arrays.launch("cpu", problem, built, inputs))


def test_a_range_has_one_at_its_greatest_size_though_its_middle_needs_none(padding_wins_within, monkeypatch):
    padding_wins_within(limit := 70_000)
    monkeypatch.setattr(regions, "_POLICIES", (Policy(), Policy(limit)))
    wanted = span(THIN, (2, 48, 16), (8, 48, 16))

    ranges = FamilyRanges(tune_favouring("cpu", wanted).record)
    greatest = ranges.record_for(wanted.family.at(wanted.high))
    assert admitted(greatest, Policy(limit))[0].plan.rewrite == "split_batch"


def only_padding(rewritten):
    return lambda *arguments: (plan for plan in rewritten(*arguments) if plan.rewrite == "pad_channels")
