import random
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from pretune.cache.home import DATABASE_NAME, SNAPSHOT_NAME, edit_home, open_home
from pretune.cache.reading import ABSENT, Stored
from pretune.cache.snapshot import Part, Snapshot, write_snapshot
from pretune.schema import wire
from pretune.schema.errors import BadInput, DamagedData, NewerVersion
from pretune.schema.merging import code_of, with_code
from pretune.schema.problem import problem_key
from pretune.schema.target import CPU, TargetInfo
from tests.support.ranges import made_up
from tests.support.records import LATER_ENVELOPE, gemm, tuned, with_later_plan

WRITER = """
import os, sys
from pretune import settings
from pretune.cache.home import edit_home
from tests.support.records import gemm, tuned

for m in range(int(sys.argv[1]), 41, 2):
    with edit_home(settings.load().home) as plans:
        plans.publish(tuned(gemm(m)))
        if "die" in sys.argv:
            plans.run("PRAGMA cache_spill = 1")
            plans.publish_many(tuned(gemm(m), attachment=os.urandom(1 << 20)) for m in range(50, 55))
            os.kill(os.getpid(), 9)
"""


def best_plans(home):
    with open_home(home) as plans:
        return {record.problem.m: record.best.plan.algorithm for record in plans.records("cpu")}


def test_reading_a_new_home_finds_nothing_and_makes_nothing(tmp_path):
    assert best_plans(tmp_path / "new") == {}
    assert not (tmp_path / "new").exists()


def test_two_writers_lose_nothing(pretune_home, python):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda first: python("-c", WRITER, first), (1, 2)))
    assert sorted(best_plans(pretune_home)) == list(range(1, 41))


def test_an_interrupted_or_killed_writer_changes_nothing(pretune_home, python):
    python("-c", WRITER, 40)
    with pytest.raises(KeyboardInterrupt), edit_home(pretune_home) as plans:
        plans.forget_target("cpu")
        raise KeyboardInterrupt
    python("-c", WRITER, 1, "die", status=-signal.SIGKILL)
    assert list(best_plans(pretune_home)) == [40]
    python("-c", WRITER, 39)
    assert sorted(path.name for path in pretune_home.iterdir()) == ["plans.lock", DATABASE_NAME]


def earlier_home(home, *results, stored=()):
    """Save these as format 1 did. `stored` has pairs of a problem and its bytes."""
    with edit_home(home / "other") as plans:
        plans.forget_target("cpu")
        plans.publish_many(results)
        plans.ban("cpu", problem_key(gemm(99)), ["0" * 12])
        records = [found for _, found in plans.stored("cpu", plans.keys("cpu"))]
        records += [Stored(tuned(problem).record, data) for problem, data in stored]
        records.sort(key=lambda each: problem_key(each.record.problem))
        write_snapshot(home / SNAPSHOT_NAME, [Part(TargetInfo(CPU), records, plans.bans("cpu"))], plans)
    return home / SNAPSHOT_NAME


@pytest.mark.parametrize(
    ("first", "second", "winner"),
    [
        ({"effort": "exhaustive", "baseline": None}, {"effort": "quick"}, "first"),
        ({"effort": "quick"}, {"effort": "exhaustive", "baseline": None}, "second"),
        ({}, {"baseline": None}, "first"),
        ({"baseline": None}, {}, "second"),
    ],
)
def test_of_two_commands_the_better_result_stays(pretune_home, first, second, winner):
    for name, options in (("first", first), ("second", second)):
        with edit_home(pretune_home) as plans:
            plans.add_result(tuned(gemm(1), plans=[name], **options))
    assert best_plans(pretune_home) == {1: winner}


def test_two_commands_that_tune_ranges_of_one_family_keep_both(pretune_home):
    with edit_home(pretune_home) as plans:
        plans.publish(made_up((70, 80, "base"), effort="quick"))
        plans.add_result(with_code(made_up((2, 64, "first"), (70, 80, "first")), {"a": b"1"}))
        plans.add_result(with_code(made_up((200, 400, "second"), effort="quick"), {"b": b"2"}))
    with open_home(pretune_home) as plans:
        found = plans.answers("cpu", [gemm(m) for m in (64, 75, 200, 100)])
        assert [each.best.plan.algorithm for each in found[:3]] == ["first", "first", "second"] and found[3] == ABSENT
        assert code_of(plans.with_attachments(found[0].family)) == {"a": b"1", "b": b"2"}


def test_an_earlier_home_is_read_then_taken_in_whole_and_left_as_it_is(pretune_home):
    later = {gemm(3): LATER_ENVELOPE, gemm(4): with_later_plan(tuned(gemm(4)).record)}
    results = [tuned(gemm(1), attachment=b"code", baseline=None), tuned(gemm(2), baseline=None)]
    path = earlier_home(pretune_home, *results, stored=later.items())
    before = path.read_bytes()
    assert best_plans(pretune_home) == {1: "fast", 2: "fast", 4: "fast"}
    with edit_home(pretune_home) as plans:
        assert plans.publish_many([tuned(gemm(m)) for m in (3, 4, 5)], replace=True) == {"kept": 2, "stored": 1}
    assert path.read_bytes() == before
    path.unlink()
    with open_home(pretune_home) as plans:
        assert [plans.with_attachments(each) for each in plans.get_many("cpu", [gemm(1), gemm(2)])] == results
        assert plans.read("cpu", list(map(problem_key, later))) == list(later.values())
        assert plans.bans("cpu") == {problem_key(gemm(99)): ("0" * 12,)}
        assert [(known.records, known.without_baseline) for known in plans.targets()] == [(5, 3)]


def test_an_earlier_home_with_a_damaged_index_loses_nothing(pretune_home, cli):
    path = earlier_home(pretune_home, *(tuned(gemm(m)) for m in range(1, 21)))
    with Snapshot(path) as snapshot:
        key = bytes.fromhex(snapshot.keys("cpu")[10])
    path.write_bytes(path.read_bytes().replace(key, b"\0" + key[1:]))
    ended = cli("forget", "--key", problem_key(gemm(20)), "--yes")
    assert ended.status == 0 and f"{path} is damaged" in ended.err
    assert sorted(best_plans(pretune_home)) == list(range(1, 20))


@pytest.mark.parametrize(
    "spoil",
    [lambda data: data[:-100], lambda data: data[:-60] + b"\xff" + data[-59:], lambda data: b"\0" + data[1:]],
    ids=["end", "manifest", "header"],
)
def test_an_earlier_home_that_cannot_be_opened_gives_up_its_records(pretune_home, spoil):
    results = [tuned(gemm(m), attachment=wire.pack({"code": b"%d" % m})) for m in range(1, 6)]
    path = earlier_home(pretune_home, *results)
    path.write_bytes(spoil(path.read_bytes()))
    with edit_home(pretune_home) as plans:
        assert "whole records are kept" in plans.damage
    with edit_home(pretune_home) as plans:
        assert plans.damage is None
        assert list(map(plans.with_attachments, plans.get_many("cpu", map(gemm, range(1, 6))))) == results


def test_one_damaged_byte_anywhere_hides_no_whole_record_and_a_writer_mends_the_file(pretune_home):
    results = [tuned(gemm(m), attachment=wire.pack({"code": b"%d" % m})) for m in range(1, 21)]
    problems, ban = [each.record.problem for each in results], {problem_key(gemm(99)): ("0" * 12,)}
    with edit_home(pretune_home) as plans:
        plans.publish_many(results)
        plans.ban("cpu", *ban, *ban.values())
        stored = plans.read("cpu", list(map(problem_key, problems)))
    path, rng = pretune_home / DATABASE_NAME, random.Random(0)
    sound = path.read_bytes()
    used = [
        at for at, byte in enumerate(sound) if byte and not any(sound[max(at - 4, 0) : at + 4] in it for it in stored)
    ]
    page_headers = [page + at for page in range(4096, len(sound), 4096) for at in (0, 4)]
    for at in (0, 16, 63, 100, 104, *page_headers, *rng.sample(used, 40)):
        data = (
            sound[:at] + bytes([rng.choice([0, sound[at] ^ 1, sound[at] ^ 128]) if at != 63 else 0]) + sound[at + 1 :]
        )
        path.write_bytes(data)
        whole = {
            problem: each.record for problem, each, it in zip(problems, results, stored, strict=True) if it in data
        }
        with open_home(pretune_home) as plans:
            assert plans.get_many("cpu", whole) == list(whole.values()), at
            assert plans.damage or (len(plans.keys("cpu")), len(plans.bans("cpu"))) == (20, 1), at
            assert [known.id for known in plans.targets()] == ["cpu"], at
        with edit_home(pretune_home) as plans:
            plans.publish(tuned(gemm(50)))
        assert not plans.damage or path.with_suffix(".sqlite.damaged").read_bytes() == data
        with open_home(pretune_home) as plans:
            assert (plans.get_many("cpu", whole), plans.damage) == (list(whole.values()), None), at


def test_a_rebuilt_home_keeps_code_bans_and_later_records_and_nothing_forgotten_comes_back(pretune_home, cli):
    result = tuned(gemm(1), attachment=wire.pack({"code": bytes(20_000)}))
    with edit_home(pretune_home) as plans:
        plans.run("PRAGMA secure_delete = OFF")
        plans.publish_many([result, tuned(gemm(2))])
        plans.restore("cpu", [(problem_key(gemm(3)), LATER_ENVELOPE)], plans)
        plans.ban("cpu", problem_key(gemm(4)), ["0" * 12])
        plans.forget("cpu", [problem_key(gemm(2))])
    path = pretune_home / DATABASE_NAME
    path.write_bytes(path.read_bytes().replace(b"CREATE TABLE records", b"CREATE TABL\xff records"))
    assert f"{path} is damaged" in cli("status").err
    assert "has been rebuilt" in cli("forget", "--key", "0" * 32, "--yes").err
    with open_home(pretune_home) as plans:
        kept, forgotten, later = plans.get_many("cpu", map(gemm, (1, 2, 3)))
        assert (plans.with_attachments(kept), forgotten, later.reason, plans.damage) == (result, ABSENT, "newer", None)
        assert plans.bans("cpu") == {problem_key(gemm(4)): ("0" * 12,)}


def test_one_damaged_record_costs_only_itself(pretune_home):
    with edit_home(pretune_home) as plans:
        plans.publish_many([tuned(gemm(1), plans=["spoil"]), tuned(gemm(2))])
    path = pretune_home / DATABASE_NAME
    path.write_bytes(path.read_bytes().replace(b"spoil", b"SPOIL"))
    assert best_plans(pretune_home) == {2: "fast"}
    with edit_home(pretune_home) as plans:
        assert plans.publish(tuned(gemm(1))) == "stored"
    assert best_plans(pretune_home) == {1: "fast", 2: "fast"}


@pytest.mark.parametrize("name", [SNAPSHOT_NAME, DATABASE_NAME])
def test_an_unreadable_home_is_never_overwritten(pretune_home, name):
    (pretune_home / name).write_text("rubbish")
    with pytest.raises(DamagedData, match="delete that file"), edit_home(pretune_home):
        pass
    with pytest.raises(BadInput, match="PRETUNE_HOME"), edit_home(pretune_home / name):
        pass
    assert (pretune_home / name).read_text() == "rubbish"


def test_a_later_database_says_to_upgrade(pretune_home):
    with closing(sqlite3.connect(pretune_home / DATABASE_NAME)) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(NewerVersion, match="upgrade"), edit_home(pretune_home):
        pass
