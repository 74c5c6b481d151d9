import hashlib
import os

import pytest

from pretune.cache import keys
from pretune.cache.home import edit_home
from pretune.cache.reading import Miss, Stored
from pretune.cache.snapshot import Part, Snapshot, write_snapshot
from pretune.cache.transfer import check_snapshot, copy_plans, export_snapshot
from pretune.schema import wire
from pretune.schema.errors import BadInput, DamagedData, NewerVersion
from pretune.schema.plan import NumpyPlan, plan_id
from pretune.schema.problem import problem_key
from pretune.schema.target import CPU, Ceilings, Target, TargetInfo
from tests.support.records import H200, gemm, pool, tuned

INFO = TargetInfo(Target.parse(H200), Ceilings(4000.0, {"bf16": 700.0}), "properties")
RESULTS = [tuned(gemm(1)), tuned(gemm(2), attachment=b"code"), tuned(gemm(1), H200)]
FAST = plan_id(NumpyPlan("fast"))


@pytest.fixture
def path(tmp_path):
    with edit_home(tmp_path / "source") as plans:
        plans.add_target(INFO)
        plans.publish_many(RESULTS)
        plans.ban("cpu", problem_key(gemm(3)), [FAST])
        export_snapshot(plans, tmp_path / "plans")
    return tmp_path / "plans"


def test_a_round_trip_keeps_everything_and_the_digest(path, any_store, tmp_path):
    with Snapshot(path) as snapshot:
        check_snapshot(snapshot)
        assert copy_plans(snapshot, any_store) == {"stored": 3}
        assert copy_plans(snapshot, any_store) == {"kept": 3}
    assert [known.info for known in any_store.targets()] == [TargetInfo(CPU), INFO]
    assert any_store.with_attachments(any_store.get_many("cpu", [gemm(2)])[0]) == RESULTS[1]
    written, _ = export_snapshot(any_store, tmp_path / "again")
    assert written == (snapshot.digest, 3, 1)
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_bans_hold_in_both_directions(path, any_store):
    any_store.publish(tuned(gemm(3)))
    any_store.ban("cpu", problem_key(gemm(1)), [FAST])
    with Snapshot(path) as snapshot:
        copy_plans(snapshot, any_store, replace=True)
    best = [record.best.plan.algorithm for record in any_store.get_many("cpu", map(gemm, (1, 2, 3)))]
    assert best == ["slow", "fast", "slow"]


@pytest.mark.slow
def test_every_changed_byte_and_every_cut_is_noticed(path):
    data = path.read_bytes()
    flipped = (data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :] for at in range(len(data)))
    for spoiled in (*flipped, *(data[:at] for at in range(0, len(data), 7)), data + b"\n"):
        path.write_bytes(spoiled)
        with pytest.raises(DamagedData), Snapshot(path) as snapshot:
            # Even unverified, it never yields a wrong record.
            [found] = snapshot.get_many("cpu", [gemm(2)])
            assert isinstance(found, Miss) or found == RESULTS[1].record
            snapshot.verify()


def test_a_sound_checksum_over_an_unsound_record_is_refused(path):
    data = path.read_bytes()[:-32].replace(b"fast", b"last", 1)
    path.write_bytes(data + hashlib.sha256(data).digest())
    with pytest.raises(DamagedData, match="record is damaged"), Snapshot(path) as snapshot:
        check_snapshot(snapshot)


def test_a_later_format_says_to_upgrade(path):
    path.write_bytes(b"PRETUNE\0\0\0\0\2")
    with pytest.raises(NewerVersion, match="upgrade"):
        Snapshot(path)


def test_what_is_no_file_is_refused_at_once(tmp_path, any_store):
    os.mkfifo(tmp_path / "pipe")
    for place in (tmp_path, tmp_path / "pipe", tmp_path / "no" / "such"):
        with pytest.raises(BadInput, match="cannot read"):
            Snapshot(place)
        with pytest.raises(BadInput, match="cannot write"):
            export_snapshot(any_store, place)


def test_an_interrupted_write_leaves_the_old_file_and_no_other(path):
    def records():
        yield Stored(RESULTS[0].record, wire.pack(RESULTS[0].record))
        raise KeyboardInterrupt

    before = path.read_bytes(), set(path.parent.iterdir())
    with Snapshot(path) as snapshot, pytest.raises(KeyboardInterrupt):
        write_snapshot(path, [Part(TargetInfo(CPU), records(), {})], snapshot)
    assert (path.read_bytes(), set(path.parent.iterdir())) == before


def test_a_reader_keeps_the_file_that_it_opened(path):
    with Snapshot(path) as snapshot:
        export_snapshot(snapshot, path, target_ids=[H200])
        assert snapshot.get_many("cpu", [gemm(1)]) == [RESULTS[0].record]
    with Snapshot(path) as snapshot:
        assert [known.id for known in snapshot.targets()] == [H200]


def test_an_export_says_what_it_left_out(store, redis_client, tmp_path):
    store.publish_many(RESULTS[:2])
    redis_client.hset(keys.plans("cpu"), problem_key(gemm(2)), b"rubbish")
    written, left_out = export_snapshot(
        store, tmp_path / "plans", keys={"cpu": [problem_key(gemm(m)) for m in (1, 2, 3)]}
    )
    assert (written.records, written.attachments, left_out) == (1, 0, {"damaged": 1, "absent": 1})


def test_no_damage_to_an_index_hides_a_whole_record(store, tmp_path):
    results = [tuned(gemm(m), attachment=wire.pack(m) if m < 3 else None) for m in range(1, 6)]
    results += [tuned(pool(2)), tuned(pool(4)), tuned(gemm(1), H200)]
    store.publish_many(results)
    export_snapshot(store, path := tmp_path / "plans")
    data, entries = path.read_bytes(), len(results) + 2
    end = int.from_bytes(data[-40:-32])
    start = end - 28 * entries
    flipped = [data[:at] + bytes([data[at] ^ 0x81]) + data[at + 1 :] for at in range(start, end, 3)]
    zeroed = [data[:at] + bytes(size) + data[at + size :] for at, size in ((start + 20, 70), (start, end - start))]
    for spoiled in flipped + zeroed:
        path.write_bytes(spoiled)
        with Snapshot(path) as snapshot:
            for result in results:
                found, absent = snapshot.get_many(result.record.target, [result.record.problem, gemm(9)])
                assert (snapshot.with_attachments(found), absent) == (result, Miss("absent"))
            assert path.name in snapshot.damage
            assert snapshot.keys("cpu") == store.keys("cpu")
