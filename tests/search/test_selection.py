"""Ranking, on invented timings."""

from pretune.schema.plan import NumpyPlan
from pretune.schema.record import Ranked
from pretune.search.selection import Rounds, displaces, rank

STEADY = Rounds([100.0] * 9, [120.0] * 9)


def scaled(warm, flushed=None):
    return Rounds([100.0 * warm] * 9, [120.0 * (flushed or warm)] * 9)


def finalist(name, factor, workspace=0, deterministic=True):
    return Ranked(NumpyPlan(name), 100 * factor, 120 * factor, workspace, deterministic, True, True), scaled(factor)


def names(finalists, heuristic):
    return [ranked.plan.algorithm for ranked in rank(finalists, heuristic and heuristic[0])]


def test_a_clear_win_displaces_the_heuristic():
    assert displaces(scaled(0.95), STEADY)
    assert displaces(scaled(1.0, 0.9), STEADY)


def test_a_gain_under_one_percent_does_not():
    assert not displaces(scaled(0.995), STEADY)


def test_a_win_with_a_loss_in_the_other_state_does_not():
    assert not displaces(scaled(0.8, 1.05), STEADY)
    assert not displaces(scaled(1.05, 0.8), STEADY)


def test_noise_does_not_excuse_a_loss():
    assert not displaces(Rounds([97.0] * 9, [116, 128, 122, 127, 117, 122, 126, 118, 122]), STEADY)


def test_a_win_within_the_noise_does_not():
    assert not displaces(Rounds([90, 104, 97, 88, 103, 96, 91, 105, 98], STEADY.flushed_us), STEADY)


def test_drifting_clocks_cancel_out():
    drift = [100.0 + 5 * turn for turn in range(9)]
    assert displaces(Rounds([0.97 * time for time in drift], drift), Rounds(drift, drift))


def test_the_heuristic_stays_first_against_a_tie():
    heuristic = finalist("heuristic", 1.0)
    assert names([finalist("tie", 0.996), heuristic], heuristic) == ["heuristic"]


def test_the_front_keeps_what_some_policy_needs():
    heuristic = finalist("heuristic", 1.0, workspace=500, deterministic=False)
    finalists = [
        finalist("lean", 1.5),
        finalist("dominated", 0.8, workspace=2000, deterministic=False),
        heuristic,
        finalist("fastest", 0.7, workspace=1000, deterministic=False),
        finalist("repeatable", 0.9, workspace=1000),
    ]
    assert names(finalists, heuristic) == ["fastest", "repeatable", "heuristic", "lean"]


def test_with_no_verified_heuristic_time_decides():
    assert names([finalist("slow", 2.0), finalist("fast", 1.0, workspace=8)], None) == ["fast", "slow"]
