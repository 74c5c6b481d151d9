"""Rank verified plans from their timings in the final. Pure functions."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from pretune.schema.record import Policy, Ranked
from pretune.schema.serving import LEAST_LEAD_US

LEAST_GAIN = 0.01
_WINNING_SHARE = 0.8
_FLUSHED_WEIGHT = 1 / 3


class Rounds(NamedTuple):
    """One plan's time in each round. Plans ran in turn, so those of one round met the same clocks."""

    warm_us: Sequence[float]
    flushed_us: Sequence[float]


def score(rounds: Rounds) -> float:
    """Lower is better. In a model, some of a call's data is still in L2 and some is not."""
    return float(median(rounds.warm_us) ** (1 - _FLUSHED_WEIGHT) * median(rounds.flushed_us) ** _FLUSHED_WEIGHT)


def displaces(challenger: Rounds, heuristic: Rounds) -> bool:
    """Whether it wins again and again by more than the noise, warm or flushed, and loses in neither."""
    won, lost = False, False
    for ours, theirs in zip(challenger, heuristic, strict=True):
        ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
        typical = median(ratios)
        margin = max(LEAST_GAIN, LEAST_LEAD_US / median(theirs), median(abs(ratio - typical) for ratio in ratios))
        won |= typical < 1 - margin and sum(ratio < 1 for ratio in ratios) >= _WINNING_SHARE * len(ratios)
        lost |= typical > 1 + LEAST_GAIN  # noise is no excuse here: a narrow win may not hold at other addresses
    return won and not lost


def rank(finalists: Sequence[tuple[Ranked, Rounds]], heuristic: Ranked | None) -> tuple[Ranked, ...]:
    """Those that displace the heuristic, the heuristic, then the rest; less any that no policy would ever reach."""
    baseline = next((rounds for ranked, rounds in finalists if ranked is heuristic), None)

    def standing(finalist: tuple[Ranked, Rounds]) -> tuple[int, float]:
        ranked, rounds = finalist
        tier = 1 if ranked is heuristic else 0 if baseline and displaces(rounds, baseline) else 2
        return tier, score(rounds)

    front: list[Ranked] = []
    for ranked, _ in sorted(finalists, key=standing):
        strictest = Policy(
            ranked.workspace_bytes, ranked.deterministic, ranked.capturable, ranked.full_precision, ranked.standalone
        )
        if ranked is heuristic or not any(earlier.is_faithful and strictest.admits(earlier) for earlier in front):
            front.append(ranked)
    return tuple(front)
