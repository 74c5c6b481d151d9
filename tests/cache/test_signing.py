import hashlib
import json
from dataclasses import replace

import msgpack
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from pretune import settings
from pretune.cache import keys
from pretune.cache.home import edit_home
from pretune.cache.plans import PlanStore
from pretune.cache.reading import decode_record
from pretune.cache.signing import Keyring
from pretune.cache.snapshot import Snapshot
from pretune.cache.stored import pack_record
from pretune.cache.transfer import copy_plans, export_snapshot
from pretune.runtime.source import PlanSource
from pretune.schema import wire
from pretune.schema.errors import BadInput, CacheWarning
from pretune.schema.plan import NumpyPlan, plan_id
from pretune.schema.problem import problem_fields, problem_key
from pretune.schema.record import Record
from pretune.schema.target import CPU
from tests.support.fleet import write_workload
from tests.support.keys import make_keys
from tests.support.records import H200, gemm, tuned, with_later_plan

RESULT = tuned(gemm(), plans=["fast", "slow", "last"], attachment=b"code")
KEY = problem_key(gemm())


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return make_keys(tmp_path_factory.mktemp("keys"), "ours")


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return make_keys(tmp_path_factory.mktemp("keys"), "theirs")


def runtime(trusted, url=None, **changes):
    return PlanSource(replace(settings.load(url), trusted_keys=trusted, timeout_ms="20000", **changes), CPU)


@pytest.mark.parametrize("place", ["redis", "snapshot", "home"])
def test_a_runtime_takes_only_what_a_trusted_key_signed(place, ours, theirs, redis_client, redis_url, tmp_path):
    store = PlanStore(redis_client, Keyring(ours.private))
    store.publish(RESULT)
    PlanStore(redis_client).publish(tuned(gemm(1)))
    PlanStore(redis_client, Keyring(theirs.private)).publish(tuned(gemm(2)))
    export_snapshot(store, tmp_path / "plans")
    with Snapshot(tmp_path / "plans") as snapshot, edit_home(settings.load().home) as home:
        copy_plans(snapshot, home)
    where = {"redis": {"url": redis_url}, "snapshot": {"snapshot": tmp_path / "plans"}, "home": {}}[place]
    plans = runtime(ours.public, **where)
    with pytest.warns(CacheWarning, match="m=1 .*not signed") as caught:
        signed, unsigned, foreign = plans.fetch([gemm(), gemm(1), gemm(2)])
    assert (signed, unsigned.reason, foreign.reason) == (RESULT.record, "untrusted", "untrusted")
    assert (len(caught), plans.stats()["untrusted"]) == (1, 2)
    (both := tmp_path / "both").write_bytes(theirs.public.read_bytes() + ours.public.read_bytes())
    assert all(isinstance(found, Record) for found in runtime(both, **where).fetch([gemm(), gemm(2)]))
    assert all(isinstance(found, Record) for found in runtime(None, **where).fetch([gemm(), gemm(1), gemm(2)]))


CHANGES = {
    "baseline": lambda record: record["baseline"].update(time_us=99.0),
    "no baseline": lambda record: record.pop("baseline"),
    "heuristic": lambda record: record["heuristic"].update(algorithm="other"),
    "plan": lambda record: record["plans"][1]["plan"].update(algorithm="other"),
    "code": lambda record: record["plans"][0].update(attachment="0" * 32),
    "workspace": lambda record: record["plans"][0].update(workspace_bytes=1),
    "order": lambda record: record["plans"].reverse(),
    "repeated plan": lambda record: record["plans"].append(record["plans"][0]),
    "new field": lambda record: record.update(mood="calm"),
    "list of plans": lambda record: record["signature"]["plans"].pop(),
    "signature": lambda record: record.update(signature=3),
    "problem": lambda record: record.update(problem=problem_fields(gemm(9))),
    "target": lambda record: record.update(target=H200),
}


@pytest.mark.parametrize("name", CHANGES)
def test_any_change_spoils_the_signature(name, ours):
    keyring = Keyring(*ours)
    record = wire.unpack(keyring.sign(pack_record(RESULT.record)), dict, "record")
    assert decode_record(wire.pack(record), "cpu", KEY, keyring) == RESULT.record
    CHANGES[name](record)
    key = problem_key(gemm(9)) if name == "problem" else KEY
    assert decode_record(wire.pack(record), record["target"], key, keyring).reason == "untrusted"


def test_the_signature_is_as_the_page_describes_it(ours):
    record = msgpack.unpackb(msgpack.unpackb(Keyring(ours.private).sign(pack_record(RESULT.record)))[2])
    signature = record.pop("signature")
    assert signature["plans"] == [hashlib.sha256(msgpack.packb(entry)).digest() for entry in record["plans"]]
    message = b"pretune record signature 1\0" + msgpack.packb(record | {"plans": signature["plans"]})
    load_pem_public_key(ours.public.read_bytes()).verify(signature["value"], message)


def test_a_ban_with_no_key_keeps_a_signature_valid(any_store, ours):
    any_store.keyring = Keyring(ours.private)
    any_store.ban("cpu", KEY, [plan_id(NumpyPlan("slow"))])
    any_store.publish(RESULT)
    any_store.keyring = Keyring(None, ours.public)
    any_store.ban("cpu", KEY, [plan_id(NumpyPlan("fast"))])
    assert any_store.get_many("cpu", [gemm()])[0].plans == RESULT.record.plans[2:]


def test_a_later_releases_signed_record_is_trusted(ours):
    keyring = Keyring(*ours)
    assert decode_record(keyring.sign(with_later_plan(RESULT.record)), "cpu", KEY, keyring).plans == RESULT.record.plans


def test_an_untrusted_record_gives_way_to_a_signed_one(store, redis_client, ours):
    store.publish(tuned(gemm(), effort="exhaustive"))
    signing = PlanStore(redis_client, Keyring(*ours))
    assert [signing.publish(RESULT), signing.publish(RESULT)] == ["stored", "kept"]


def test_an_import_signs_nothing_and_takes_only_what_is_trusted(store, cli, ours, tmp_path, monkeypatch):
    store.publish(RESULT)
    export_snapshot(store, tmp_path / "plans")
    monkeypatch.setenv("PRETUNE_SIGNING_KEY_FILE", str(ours.private))
    assert json.loads(cli("import", tmp_path / "plans", "--json").out)["stored"] == 1
    monkeypatch.setenv("PRETUNE_TRUSTED_KEYS_FILE", str(ours.public))
    assert json.loads(cli("import", tmp_path / "plans", "--json").out)["left_out"] == {"untrusted": 1}
    workload = write_workload(tmp_path / "work.jsonl", [gemm()])
    assert json.loads(cli("lookup", workload, "--json").out)["reason"] == "untrusted"
    assert cli("export", workload, "-o", tmp_path / "signed", "--min-coverage", 1).status == 1
    assert "Removed 1" in cli("forget", workload, "--yes").out


def test_key_files_are_read_as_people_save_them(ours, theirs, tmp_path):
    text = f"\ufeff# old\n{theirs.public.read_text()}\n# new\n{ours.public.read_text().strip()}"
    (tmp_path / "trusted").write_bytes(text.replace("\n", " \r\n  ").encode())
    keyring = Keyring(ours.private, tmp_path / "trusted")
    assert keyring.objection(keyring.sign(pack_record(RESULT.record))) is None


def test_wrong_key_files_are_named_and_never_quoted(ours, theirs, tmp_path):
    other = make_keys(tmp_path, "other", "x25519")
    (empty := tmp_path / "empty").touch()
    (cut := tmp_path / "cut").write_bytes(theirs.public.read_bytes() + ours.public.read_bytes()[:60])
    secret = ours.private.read_text()
    for files, words in [
        ((ours.public, None), "one Ed25519 private key"),
        ((other.private, None), "one Ed25519 private key"),
        ((tmp_path / secret, None), "cannot read the file named by PRETUNE_SIGNING_KEY_FILE"),
        ((None, ours.private), "entry 1 .* not an Ed25519 public key"),
        ((None, other.public), "entry 1 .* not an Ed25519 public key"),
        ((None, empty), "whole keys"),
        ((None, cut), "whole keys"),
        ((ours.private, theirs.public), "lacks the public half"),
    ]:
        with pytest.raises(BadInput, match=words) as caught:
            Keyring(*files)
        assert secret.splitlines()[1][-20:] not in str(caught.value)


def test_a_runtime_that_cannot_read_its_keys_trusts_nothing(store, redis_url, tmp_path):
    store.publish(RESULT)
    with pytest.warns(CacheWarning, match="PRETUNE_TRUSTED_KEYS_FILE"):
        plans = runtime(tmp_path / "none", redis_url)
    assert plans.fetch([gemm()])[0].reason == "untrusted"
    assert plans.attachment(RESULT.record.best.attachment) is None


def test_with_no_keys_the_library_is_not_loaded(python):
    code = (
        "import sys, pretune; pretune.Runtime('cpu'); import pretune.cli.lookup; print('cryptography' in sys.modules)"
    )
    assert python("-c", code).stdout.strip() == "False"


def test_tune_signs_and_verify_signs_again_without_retuning(pretune, cli, ours, theirs, tmp_path):
    workload = write_workload(tmp_path / "work.jsonl", [gemm()])
    pretune("tune", workload, "--device", "cpu", "--effort", "quick", PRETUNE_SIGNING_KEY_FILE=theirs.private)
    [tuned_once] = runtime(theirs.public).fetch([gemm()])
    with edit_home(settings.load().home) as home:
        home.publish(tuned(gemm(9), plans=["no such algorithm"]))
    assert "needs PRETUNE_SIGNING_KEY_FILE" in cli("verify", "--device", "cpu", "--sign").err
    keys_in_use = {"PRETUNE_SIGNING_KEY_FILE": ours.private, "PRETUNE_TRUSTED_KEYS_FILE": ours.public}
    assert "1 failed; 1 signed" in pretune("verify", "--device", "cpu", "--sign", status=1, **keys_in_use).stdout
    with pytest.warns(CacheWarning, match="not signed"):
        again, failed = runtime(ours.public).fetch([gemm(), gemm(9)])
    assert (again, failed.reason) == (tuned_once, "untrusted")


def test_only_the_bytes_that_were_checked_are_signed(redis_client, ours):
    store = PlanStore(redis_client, Keyring(ours.private))
    redis_client.hset(keys.plans("cpu"), KEY, since := pack_record(tuned(gemm(), plans=["other"]).record))
    assert not store.sign("cpu", KEY, pack_record(RESULT.record))
    assert store.read("cpu", [KEY]) == [since]
