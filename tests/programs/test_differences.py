import random

import pytest

from pretune.programs.differences import difference, in_turn


def test_the_order_favours_neither_way():
    assert list(in_turn(3)) == [False, True, True, False, False, True]


def test_a_difference_is_called_one_only_beyond_the_noise():
    found = difference([10, 10, 10], [11, 12, 13], paired=True)
    assert (found.speedup, *found.noise) == pytest.approx((1.197, 0.973, 1.473), abs=1e-3)
    assert found.verdict == "within the noise"
    assert difference([10, 10, 10], [12, 12.1, 12.2], paired=True).verdict == "faster"
    assert difference([60, 70], [6, 7], paired=False).verdict == "slower"
    assert difference([1], [9], paired=False).verdict == "noise unknown"
    assert difference([1], [], paired=False) is None


def test_a_drift_that_both_of_a_pair_share_is_no_noise():
    on, off = [10, 20, 30], [11, 22.1, 33]
    assert [difference(on, off, paired=paired).verdict for paired in (True, False)] == ["faster", "within the noise"]


@pytest.mark.parametrize(("paired", "samples"), [(True, 10), (False, 3)])
def test_equal_programs_seem_to_differ_once_in_twenty(paired, samples):
    chance = random.Random(0)

    def times():
        return [chance.gauss(100, 5) for _ in range(samples)]

    assert (
        30 <= sum(difference(times(), times(), paired=paired).verdict != "within the noise" for _ in range(1000)) <= 70
    )
