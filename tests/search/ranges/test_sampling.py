"""Which of a search's plans go on to be timed across a range."""

from types import SimpleNamespace

from pretune.backends.interface import Traits
from pretune.search.ranges.sampling import fastest_for_demands
from pretune.search.screen import Candidate


def timed(name, mib, deterministic=True):
    return Candidate(name, SimpleNamespace(workspace_bytes=mib << 20, traits=lambda: Traits(deterministic)), 1.0)


def test_a_plan_within_the_limit_is_kept_behind_any_number_that_are_not():
    leaders = [timed("whole", 786)] * 500 + [timed("in parts", 209, False), timed("steady", 209), timed("lean", 0)]
    assert [each.plan for each in fastest_for_demands(leaders, 256 << 20)] == ["in parts", "lean", "steady"]
