"""What a later release has stored is kept byte for byte, called newer, and used as far as it is known."""

import hashlib
import json

import msgspec
import pytest

from pretune.cache import keys, misses
from pretune.cache.reading import Stored
from pretune.cache.snapshot import Part, Snapshot, write_snapshot
from pretune.cache.stored import Pieces
from pretune.cache.transfer import copy_plans, export_snapshot
from pretune.jobs.needs import needs_job
from pretune.schema import wire
from pretune.schema.plan import NumpyPlan, describe_plan, plan_id
from pretune.schema.problem import problem_fields, problem_key
from pretune.schema.target import CPU, TargetInfo
from tests.support.records import LATER_ENVELOPE, LATER_PLAN, gemm, tuned, with_later_plan

KEY = problem_key(gemm())
RESULT = tuned(gemm(), attachment=b"code", baseline=None)
FIELDS = msgspec.to_builtins(RESULT.record)
PARTLY_KNOWN = with_later_plan(RESULT.record)


def changed(**fields):
    return wire.pack(FIELDS | fields)


def only_plan(plan):
    return changed(plans=[FIELDS["plans"][0] | {"plan": plan}])


UNUSABLE = {
    "envelope": LATER_ENVELOPE,
    "plan kind": only_plan(LATER_PLAN),
    "plan field": only_plan({"kind": "numpy", "algorithm": "fast", "threads": 2}),
    "op": changed(problem={"op": "fft"}),
    "problem field": changed(problem=FIELDS["problem"] | {"sparse": True}),
    "dtype": changed(problem=FIELDS["problem"] | {"dtype": "f2"}),
    "effort": changed(evidence=FIELDS["evidence"] | {"effort": "heroic"}),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_an_unusable_record_is_newer_and_only_forgetting_removes_it(store, redis_client, name):
    redis_client.hset(keys.plans("cpu"), KEY, UNUSABLE[name])
    assert store.get_many("cpu", [gemm()])[0].reason == "newer"
    assert store.publish(tuned(gemm()), replace=True) == "kept"
    store.ban("cpu", KEY, ["0" * 12])
    assert store.read("cpu", [KEY]) == [UNUSABLE[name]]
    assert store.forget("cpu", [KEY]) == 1


@pytest.mark.parametrize("evidence", [{"tuned_at": 1_800_000_000_000}, {"tuned_at": -1}, {"seconds": float("inf")}])
def test_an_impossible_figure_is_damage(store, redis_client, evidence):
    redis_client.hset(keys.plans("cpu"), KEY, changed(evidence=FIELDS["evidence"] | evidence))
    assert store.get_many("cpu", [gemm()])[0].reason == "damaged"


def test_the_known_plans_of_a_record_are_used_and_it_is_not_retuned(store, redis_client):
    redis_client.hset(keys.plans("cpu"), KEY, PARTLY_KNOWN)
    [found] = store.get_many("cpu", [gemm()])
    assert found.plans == RESULT.record.plans
    assert not needs_job(gemm(), found, "exhaustive", "99")
    assert store.publish(tuned(gemm(), effort="exhaustive"), replace=True) == "kept"
    redis_client.hset(keys.plans("cpu"), KEY, changed(heuristic=LATER_PLAN))
    [found] = store.get_many("cpu", [gemm()])
    assert found.plans == RESULT.record.plans and "later release" in describe_plan(found.heuristic)


def test_a_partly_known_record_travels_whole_and_a_ban_takes_only_its_plan(store, redis_client, tmp_path):
    store.publish(RESULT)
    redis_client.hset(keys.plans("cpu"), KEY, PARTLY_KNOWN)
    export_snapshot(store, tmp_path / "plans")
    store.forget_target("cpu")
    with Snapshot(tmp_path / "plans") as snapshot:
        copy_plans(snapshot, store)
    assert store.read("cpu", [KEY]) == [PARTLY_KNOWN]
    store.ban("cpu", KEY, [plan_id(NumpyPlan("fast"))])
    fields, (later, _, slow) = Pieces.of(PARTLY_KNOWN)
    assert store.read("cpu", [KEY]) == [Pieces(fields, [later, slow]).pack()]
    assert store.attachment(wire.attachment_digest(b"code")) == b"code"  # the later plan names it too
    store.ban("cpu", KEY, [hashlib.sha256(msgspec.msgpack.encode(LATER_PLAN, order="sorted")).hexdigest()[:12]])
    assert store.read("cpu", [KEY]) == [Pieces(fields, [slow]).pack()]


def test_an_import_takes_what_it_knows_and_counts_the_rest(store, tmp_path, cli):
    pairs = [(RESULT.record, LATER_ENVELOPE), (other := tuned(gemm(9)).record, wire.pack(other))]
    records = sorted((Stored(*pair) for pair in pairs), key=lambda each: problem_key(each.record.problem))
    write_snapshot(tmp_path / "plans", [Part(TargetInfo(CPU), records, {})], store)
    imported = json.loads(cli("import", tmp_path / "plans", "--json").out)
    assert (imported["stored"], imported["left_out"]) == (1, {"newer": 1})
    with Snapshot(tmp_path / "plans") as snapshot:
        assert (snapshot.get_many("cpu", [gemm()])[0].reason, snapshot.damage) == ("newer", None)


def test_a_later_miss_stays_and_does_not_crowd_out_ours(redis_client):
    later = [LATER_ENVELOPE, wire.pack(problem_fields(gemm()) | {"sparse": True})]
    later += [wire.pack({"op": "fft", "size": size}) for size in range(1500)]
    redis_client.zadd(keys.misses("cpu"), dict.fromkeys(later, 9))
    misses.note(redis_client, "cpu", {gemm(): 1})
    assert misses.most_called(redis_client, "cpu", limit=1) == [(gemm(), 1)]
    assert misses.count_misses(redis_client, "cpu") == len(later) + 1
