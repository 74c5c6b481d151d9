"""Where ranges part, and which plans hold them, by invented timings."""

import math
import random

import pytest
from msgspec.structs import replace

from pretune.schema.box import Box
from pretune.schema.plan import NumpyPlan
from pretune.schema.record import Baseline, Ranked, Sample, Timing
from pretune.search.contract import Untunable
from pretune.search.ranges.parting import part
from pretune.search.ranges.regions import Region, joined
from pretune.search.ranges.sizes import Cell, cells
from tests.support.cases import MATRICES, PLAIN, STEM
from tests.support.ranges import span


def parted(times, high=4096, seconds=60.0, workspace=lambda name, m: 0, wavering=()):
    """`times` gives each plan's share of the baseline's time at a size, or None where it is refused."""
    plans = {name: Ranked(NumpyPlan(name), 1.0, 1.0, 0, name not in wavering, True, True) for name in times}

    def timer(sizes, names):
        shares = {name: times[name](*sizes) for name in names}
        timings = {name: Timing(100 * it, 100 * it, workspace(name, *sizes)) for name, it in shares.items() if it}
        return Sample(sizes, Baseline("library", "", 100.0, 100.0), timings)

    regions = joined(part([Region(Cell(Box((1,), (high,)), (1,)), list(times))], plans, timer, seconds), plans)
    return [(region.cell.box.low[0], region.cell.box.high[0], *region.contenders) for region in regions]


def test_a_plan_that_wins_everywhere_holds_one_range():
    assert parted({"a": lambda m: 0.5, "b": lambda m: 0.7}) == [(1, 4096, "a")]


def test_a_range_parts_where_the_winner_changes():
    assert parted({"small": lambda m: 0.5 if m <= 300 else 0.9, "large": lambda m: 0.7}) == [
        (1, 300, "small"),
        (301, 4096, "large"),
    ]


@pytest.mark.parametrize("beyond", [1.2, None], ids=["slower", "refused"])
def test_where_nothing_wins_the_baseline_runs(beyond):
    assert parted({"a": lambda m: 0.6 if m >= 1000 else beyond}) == [(1, 999), (1000, 4096, "a")]
    assert parted({"a": lambda m: 0.995}) == [(1, 4096)]


def test_a_lead_that_swings_with_the_size_holds_only_sizes_at_which_it_wins():
    def waves(m):
        return 0.99 + 0.08 * math.sin(m)

    held = [m for low, high, *plans in parted({"a": waves}) if plans for m in range(low, high + 1)]
    assert max(map(waves, held), default=0) < 1.03


def test_a_narrow_lead_is_not_believed_without_time_for_more_samples():
    assert parted({"a": lambda m: 0.95}, seconds=0) == [(1, 4096)]
    assert parted({"a": lambda m: 0.95}) == [(1, 4096, "a")]


def test_each_policy_gets_a_plan():
    times = {"roomy": lambda m: 0.3, "wavering": lambda m: 0.4, "strict": lambda m: 0.6, "needless": lambda m: 0.7}
    ranges = parted(times, workspace=lambda name, m: (name == "roomy") << 29, wavering=["wavering"])
    assert ranges == [(1, 4096, "roomy", "wavering", "strict")]


def test_sizes_that_do_not_fit_in_memory_leave_the_others_their_plan():
    def fitting(m):
        if m > 2000:
            raise Untunable("does not fit in memory")
        return 0.5

    assert parted({"a": fitting}) == [(1, 2000, "a"), (2001, 4096)]


@pytest.mark.parametrize(
    ("wanted", "multiples"),
    [
        (span(MATRICES, 1, 8192), (1, 1, 1)),
        (span(replace(MATRICES, trans_a=True), 1, 8192), (1, 1, 1)),
        (span(PLAIN, (1, 8, 8), (64, 99, 99)), (1, 1, 1)),
        (span(STEM, (1, 8, 8), (64, 99, 99)), (1, 1, 8)),
        (span(replace(STEM, dtype="f32"), (1, 8, 8), (64, 99, 99)), (1, 1, 4)),
    ],
)
def test_every_size_is_in_one_cell_and_aligned_sizes_have_their_own(wanted, multiples):
    found, rng = cells(wanted.family, wanted.box, 4, 8), random.Random(0)
    assert len(found) == 8 and {cell.multiples for cell in found} == {multiples}
    for _ in range(300):
        sizes = tuple(map(rng.randint, *wanted.box))
        assert sum(cell.holds(sizes) for cell in found) == 1
    for cell in found:
        assert all(map(cell.holds, [*cell.ends(), *cell.between(), *cell.variety(50)]))
    assert any(sizes[1] % 2 for sizes in list(found[-1].between())[:2])
