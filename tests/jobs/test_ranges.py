"""A family's one job, from a producer through a real worker."""

from pretune import Producer, Runtime
from pretune.cache import misses
from pretune.cache.plans import PlanStore
from pretune.cache.signing import Keyring
from pretune.jobs.job import Failure, Spec
from pretune.producer.misses import submit_misses
from pretune.producer.submit import Order, submit
from pretune.schema.plan import NumpyPlan, plan_id
from pretune.schema.problem import problem_fields, problem_key
from pretune.schema.wire import unpack
from tests.support.keys import make_keys
from tests.support.ranges import made_up, span
from tests.support.records import gemm

FAMILY = problem_key(span(gemm(), 1, 2))


def queue(fleet, low, high, effort="quick"):
    return submit(fleet, "cpu", [span(gemm(), low, high)], Order(effort)).outcomes[FAMILY]


def claimed(jobs):
    claim = jobs.claim("worker", 60)
    return claim, claim.widened(unpack(claim.spec, Spec, "job"))


def test_the_job_grows_to_hold_all_that_is_asked_even_while_it_runs(fleet, jobs):
    assert [queue(fleet, 10, 20), queue(fleet, 5, 12)] == ["queued", "waiting"]
    claim, wanted = claimed(jobs)
    assert wanted == span(gemm(), 5, 20) and queue(fleet, 30, 2**31 - 1) == "waiting"
    jobs.finish("worker", claim, None, 0)
    claim, wanted = claimed(jobs)
    assert wanted == span(gemm(), 5, 2**31 - 1)
    jobs.finish("worker", claim, None, 0)
    assert jobs.states([FAMILY]) == [None]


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


def test_a_signing_worker_extends_only_a_record_that_was_signed(fleet, tmp_path):
    signing = PlanStore(fleet.cache, Keyring(make_keys(tmp_path, "worker").private))
    fleet.plans.publish(tuned := made_up((10, 20, "split_k")))
    assert (fleet.plans.to_extend("cpu", FAMILY), signing.to_extend("cpu", FAMILY)) == (tuned, None)
    signing.publish(tuned, replace=True)
    assert signing.to_extend("cpu", FAMILY) == tuned
