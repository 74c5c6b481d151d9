"""When a new size in a range is looked up."""

from itertools import count

import pytest

from pretune.torch.eager.new_sizes import LOOK_AGAIN_EVERY, NewSizes


def after_lookups(*hosts_us, saved_us):
    sizes = NewSizes()
    for host_us in hosts_us:
        sizes.note_lookup("family", 100, host_us, saved_us)
    return sizes


def calls_put_off(sizes, elements=100, weight=1.0, signature="size"):
    return next(turn for turn in count() if not sizes.put_off(signature, "family", elements, weight))


@pytest.mark.parametrize(
    ("saved_us", "elements", "weight", "calls"),
    [(100, 100, 1, 9), (100, 500, 1, 1), (100, 100, 0.5, 4), (1000, 100, 1, 0), (0, 100, 1, 199), (0, 100, 0, 0)],
)
def test_a_size_waits_until_it_has_forgone_what_its_lookup_costs(saved_us, elements, weight, calls):
    assert calls_put_off(after_lookups(1e6, 1000, saved_us=saved_us), elements, weight) == calls


def test_loading_a_family_and_a_pause_are_not_taken_for_the_cost_of_a_size():
    assert calls_put_off(after_lookups(1e6, saved_us=100)) == 0
    assert calls_put_off(after_lookups(1e6, 1000, 4e5, saved_us=100)) <= 11


def test_one_lookup_tells_where_another_thread_has_loaded_the_family():
    sizes = NewSizes(loaded_elsewhere=True)
    assert sizes.note_lookup("family", 100, 1000, 100) and calls_put_off(sizes) == 9


def test_some_sizes_are_looked_up_anyway_and_all_after_one_that_no_range_holds():
    sizes = after_lookups(1024, 1024, saved_us=0)
    due = [size for size in range(3 * (LOOK_AGAIN_EVERY + 1)) if not sizes.put_off(size, "family", 100, 1)]
    assert len(due) == 3
    sizes.forget("family")
    assert calls_put_off(sizes) == 0


@pytest.mark.parametrize(("saved_us", "at_once"), [(10, 5), (0, 0)])
def test_pytorchs_slower_planning_pays_for_the_lookups_of_plans_that_spare_it(saved_us, at_once):
    sizes = after_lookups(1000, 1000, saved_us=saved_us)
    sizes.note_first_call("family", 6000)
    assert sum(not sizes.put_off(size, "family", 100, 1) for size in range(20)) == at_once
