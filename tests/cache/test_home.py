import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from pretune.cache.home import FILE_NAME, HomeMirror, edit_home, open_home
from pretune.schema.errors import BadInput, DamagedData
from pretune.schema.plan import NumpyPlan, plan_id
from pretune.schema.problem import problem_key
from tests.support.records import gemm, tuned

WRITER = """
import os, sys
from pretune import settings
from pretune.cache.home import edit_home
from tests.support.records import gemm, tuned

if "die" in sys.argv:
    os.fsync = lambda file: os.kill(os.getpid(), 9)
for m in range(int(sys.argv[1]), 41, 2):
    with edit_home(settings.load().home) as plans:
        plans.publish(tuned(gemm(m)))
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
    assert sorted(path.name for path in pretune_home.iterdir()) == ["plans.lock", FILE_NAME]


def test_a_mirror_saves_its_own_work_and_respects_others(pretune_home, store):
    with edit_home(pretune_home) as plans:
        plans.publish_many(tuned(gemm(m), attachment=b"old") for m in (1, 2, 3))
    mirror = HomeMirror(pretune_home, store)
    assert (store.count("cpu"), mirror.save()) == (3, 0)
    with edit_home(pretune_home) as plans:
        plans.publish(tuned(gemm(1), plans=["theirs"]), replace=True)
        plans.forget("cpu", [problem_key(gemm(2))])
        plans.ban("cpu", problem_key(gemm(4)), [plan_id(NumpyPlan("fast"))])
    ours = tuned(gemm(3), plans=["ours"], attachment=b"new")
    store.publish_many([ours, tuned(gemm(4))], replace=True)
    assert (mirror.save(), mirror.save()) == (2, 0)
    assert best_plans(pretune_home) == {1: "theirs", 3: "ours", 4: "slow"}
    saved = (pretune_home / FILE_NAME).read_bytes()
    assert b"new" in saved and b"old" not in saved


def test_one_damaged_record_costs_only_itself(pretune_home):
    with edit_home(pretune_home) as plans:
        plans.publish_many([tuned(gemm(1), plans=["spoil"]), tuned(gemm(2))])
    path = pretune_home / FILE_NAME
    path.write_bytes(path.read_bytes().replace(b"spoil", b"SPOIL"))
    assert best_plans(pretune_home) == {2: "fast"}
    with edit_home(pretune_home) as plans:
        assert plans.publish(tuned(gemm(1))) == "stored"
    assert best_plans(pretune_home) == {1: "fast", 2: "fast"}


def test_an_unreadable_home_is_never_overwritten(pretune_home):
    (pretune_home / FILE_NAME).write_text("rubbish")
    with pytest.raises(DamagedData, match="delete that file"), edit_home(pretune_home):
        pass
    with pytest.raises(BadInput, match="PRETUNE_HOME"), edit_home(pretune_home / FILE_NAME):
        pass
    assert (pretune_home / FILE_NAME).read_text() == "rubbish"
