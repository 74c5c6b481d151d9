"""A family's one job, from a producer through a real worker."""

import json

from msgspec.msgpack import encode

from pretune import Producer, Runtime
from pretune.cache import misses
from pretune.cache.home import edit_home
from pretune.cache.plans import PlanStore
from pretune.cache.signing import Keyring
from pretune.jobs.inbox import InboxState
from pretune.jobs.job import Failure, Spec
from pretune.producer.follow import Progress, follow
from pretune.producer.inbox import take_in
from pretune.producer.misses import submit_misses
from pretune.producer.submit import Order, submit
from pretune.schema.plan import NumpyPlan, plan_id
from pretune.schema.problem import parse_problem, problem_fields, problem_key
from pretune.schema.record import Record
from pretune.schema.wire import unpack
from tests.support.fleet import write_workload
from tests.support.keys import make_keys
from tests.support.ranges import made_up, span
from tests.support.records import H200, gemm, tuned

FAMILY = problem_key(span(gemm(), 1, 2))


def queue(fleet, low, high, effort="quick"):
    return submit(fleet, "cpu", [span(gemm(), low, high)], Order(effort)).outcomes[FAMILY]


def claimed(jobs):
    claim = jobs.claim("worker", 60)
    return claim, unpack(claim.spec, Spec, "job").over(claim.sizes).problem


def test_the_job_takes_each_range_in_turn_even_one_that_comes_while_it_runs(fleet, jobs):
    assert [queue(fleet, 10, 20), queue(fleet, 5, 12), queue(fleet, 10, 20)] == ["queued", "waiting", "waiting"]
    claim, wanted = claimed(jobs)
    assert wanted == span(gemm(), 10, 20) and queue(fleet, 30, 2**31 - 1) == "waiting"
    for ends in ((5, 12), (30, 2**31 - 1)):
        jobs.finish("worker", claim, None, 0)
        claim, wanted = claimed(jobs)
        assert wanted == span(gemm(), *ends)
    jobs.finish("worker", claim, None, 0)
    assert jobs.states([FAMILY]) == [None]


def test_a_range_that_fails_keeps_no_other_of_its_family_from_being_tuned(fleet, jobs):
    bad, worse, good = (span(gemm(), low, low + 5) for low in (10, 20, 30))
    following = [Progress(fleet, submit(fleet, "cpu", [each], Order("quick"))) for each in (bad, worse, good)]
    while jobs.counts().queued:
        claim, wanted = claimed(jobs)
        if wanted == good:
            fleet.plans.publish(made_up((30, 35)))
            jobs.finish("worker", claim, None, 0)
        else:
            jobs.fail("worker", claim.key, Failure("untunable", "no"), 0)
    assert follow(following, lambda: None, 0) and [each.tuned for each in following] == [0, 0, 1]
    with Producer() as producer:
        for wanted, outcome in ((worse, "failed"), (span(gemm(), 40, 45), "queued")):
            assert producer.submit(wanted, target="cpu").progresses[0].submission.outcomes == {FAMILY: outcome}


def test_ranges_that_together_pass_the_size_limit_share_a_job_and_a_record(fleet, jobs, cli, tmp_path):
    conv = {"op": "conv", "dtype": "f16", "weight": [64, 64, 3, 3], "padding": 1}
    sizes = [({"between": [1, batch]}, {"between": pixels}) for batch, pixels in ((8192, [8, 32]), (2, [512, 2048]))]
    asked = [conv | {"input": [batch, 64, pixels, pixels]} for batch, pixels in sizes]
    spans = list(map(parse_problem, asked))

    def drained(store):
        found = []
        while store.counts().queued:
            claim, wanted = claimed(store)
            store.finish("worker", claim, None, 0)
            found.append(wanted)
        return set(found)

    fleet.inbox.push([encode({"problem": each, "target": "cpu"}) for each in (*asked, problem_fields(gemm()))])
    assert (take_in(fleet), fleet.inbox.state(5)) == (3, InboxState())
    assert drained(jobs) >= {*spans, gemm()}
    (tmp_path / "w").write_text("\n".join(map(json.dumps, asked)))
    assert cli("submit", tmp_path / "w", "--target", "cpu").status == 0 and drained(jobs) >= set(spans)
    for each in spans:
        assert fleet.plans.add_result(made_up((*each.box, "matmul"), problem=each.typical)) == "stored"
    assert all(isinstance(found, Record) for found in fleet.plans.answers("cpu", spans))
    assert cli("submit", "--from-target", "cpu", "--target", H200).status == 0
    assert drained(fleet.jobs(H200)) == set(spans)


def test_only_new_sizes_a_higher_effort_or_a_ban_make_a_job(fleet, jobs):
    fleet.plans.publish(made_up((10, 20, "split_k"), (21, 30), effort="quick"))
    assert [queue(fleet, 10, 30), queue(fleet, 12, 25)] == ["tuned", "tuned"]
    for again in ((10, 31), (12, 13, "standard")):
        assert queue(fleet, *again) == "queued" and jobs.cancel([FAMILY]) == 1
    fleet.plans.publish(made_up((10, 20, "split_k"), (21, 30, "matmul")), replace=True)
    fleet.plans.ban("cpu", FAMILY, [plan_id(NumpyPlan("split_k"))])
    assert [queue(fleet, 21, 30), queue(fleet, 20, 30)] == ["tuned", "queued"]


def test_misses_at_several_sizes_become_a_range_and_are_then_gone(fleet, lab, monkeypatch):
    monkeypatch.setenv("PRETUNE_TIMEOUT_MS", "20000")
    misses.note(fleet.cache, "cpu", {gemm(20): 1, gemm(31): 2, gemm(40): 1, gemm(24): 500})
    lab.worker()
    with Producer() as producer:
        results = producer.submit_misses(target="cpu", effort="quick").wait(120).results()
        assert {each.problem for each in results if each.record} == {span(gemm(), 16, 50), gemm(24)}
        assert not producer.submit_misses(target="cpu", effort="quick").results()
        assert misses.most_called(fleet.cache, "cpu") == []
        [wider] = (
            producer.submit(problem_fields(span(gemm(), 40, 90)), target="cpu", effort="quick").wait(120).results()
        )
    assert wider.record.problem == span(gemm(), 16, 90)
    rt = Runtime(device="cpu")
    assert [rt.plan(gemm(m)).source for m in (15, 16, 33, 90, 91)] == ["heuristic", *["cache"] * 3, "heuristic"]
    assert rt.stats()["range_hits"] == 3 and fleet.jobs("cpu").counts().totals["families"] == 2


def test_misses_stay_exact_where_their_range_has_failed(fleet, jobs):
    missed = dict.fromkeys(map(gemm, (20, 31, 40)), 1)
    misses.note(fleet.cache, "cpu", missed)
    queue(fleet, 16, 50)
    jobs.fail("worker", jobs.claim("worker", 60).key, Failure("error", "a bug"), 0)
    assert set(submit_misses(fleet, "cpu", Order(), 1).problems.values()) == missed.keys()


def test_a_signing_worker_tunes_the_unsigned_ranges_of_its_family_again(fleet, lab, tmp_path):
    keys = make_keys(tmp_path, "worker")
    fleet.plans.publish(made_up((10, 12, "planted"), effort="quick"))
    lab.worker(PRETUNE_SIGNING_KEY_FILE=str(keys.private))
    with Producer() as producer:
        producer.submit(span(gemm(), 20, 22), target="cpu", effort="quick").wait(120)
    trusting = PlanStore(fleet.cache, Keyring(None, keys.public))
    old, new = trusting.answers("cpu", [span(gemm(), 10, 12), span(gemm(), 20, 22)])
    assert isinstance(old, Record) and old == new and NumpyPlan("planted") not in [each.plan for each in old.plans]


def test_a_tune_with_no_key_leaves_signed_records_as_they_are_and_says_why(lab, pretune_home, tmp_path):
    keyring, signed = Keyring(make_keys(tmp_path, "worker").private), [made_up((10, 12, "matmul")), tuned(gemm(40))]
    with edit_home(pretune_home, keyring) as plans:
        plans.publish_many(signed)
        before = plans.read("cpu", plans.keys("cpu"))
    workload = write_workload(tmp_path / "w", [span(gemm(), 10, 14), gemm(40)])
    command = lab.run("tune", workload, "--device", "cpu", "--effort", "exhaustive")
    assert command.returncode == 1 and command.output.count("set PRETUNE_SIGNING_KEY_FILE") == 2
    with edit_home(pretune_home) as plans:
        late = made_up((10, 14, "matmul")), tuned(gemm(40), effort="exhaustive")
        assert list(map(plans.add_result, late)) == ["kept", "kept"]
        assert plans.read("cpu", plans.keys("cpu")) == before
