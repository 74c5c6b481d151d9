import sys
from concurrent.futures import ThreadPoolExecutor

from pretune.schema.bounded import Recent, tally


def test_a_full_tally_keeps_counting_the_keys_that_it_has():
    counts = {}
    for key, more in (("a", 1), ("b", 2), ("c", 4), ("a", 8)):
        tally(counts, key, more, most=2)
    assert counts == {"a": 9, "b": 2}


def test_the_hottest_entry_stays_although_it_is_the_oldest():
    dropped = []
    table = Recent(8, dropped.append)
    table.add("hot", "hot")
    for number in range(1, 101):
        table.add(number, number)
        assert table.get("hot") == "hot"
    assert len(table) == 8 and sorted(dropped) == list(range(1, 94))


def test_a_working_set_that_just_fits_is_kept_whole():
    table = Recent(8)
    for number in range(1, 9):
        table.add(number, number)
    assert [table.get(number) for number in [*range(1, 9)] * 3] == [*range(1, 9)] * 3


def test_the_first_value_of_a_key_is_kept_until_it_is_discarded():
    table = Recent(2)
    assert [table.add("a", 1), table.add("b", 2), table.add("a", 3)] == [1, 2, 1]
    table.discard("a")
    assert (table.get("a"), table.items()) == (None, [("b", 2)])


def test_under_threads_every_entry_is_kept_or_dropped_once():
    dropped, interval = [], sys.getswitchinterval()
    table = Recent(16, dropped.append)

    def churn(start):
        for number in range(start, start + 2000):
            table.add(number, number)
            table.get(number - 3), table.values()

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(churn, range(1, 16000, 2000)))
    finally:
        sys.setswitchinterval(interval)
    assert len(table) == 16 and sorted(dropped + table.values()) == list(range(1, 16001))
