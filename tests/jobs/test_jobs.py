"""The job records and the GPU lease, against a real Redis and with no worker."""

import uuid

from pretune.jobs.job import DailyBudget, Failure, Spec
from pretune.jobs.leases import GpuLease
from pretune.producer.follow import VANISHED, Progress, follow
from pretune.schema.problem import problem_key
from pretune.schema.wire import pack, unpack
from tests.support.fleet import queue
from tests.support.records import gemm, tuned
from tests.support.redis_server import eventually


def drain(jobs):
    sizes = []
    while claim := jobs.claim("worker", 60):
        sizes.append(unpack(claim.spec, Spec, "job").problem.m)
        jobs.finish("worker", claim, None, 0)
    return sizes


def test_a_spec_has_these_bytes():
    assert pack(Spec(gemm(8), 1 << 20)).hex() == (
        "9301ce889f01b1c43a82a770726f626c656d85a56474797065a3663332a16b20a16d08"
        "a16e10a26f70a467656d6daf776f726b73706163655f6c696d6974ce00100000"
    )


def test_urgent_jobs_overtake_bulk_ones_and_order_is_otherwise_kept(fleet, jobs):
    queue(fleet, *range(10, 22), priority="bulk")
    queue(fleet, 5, 4)
    queue(fleet, 1, 20, priority="urgent")
    queue(fleet, 1, 4, priority="bulk")
    assert drain(jobs) == [1, 20, 5, 4, *range(10, 20), 21]
    assert fleet.queue.keys("pretune:jobs:cpu:job:*") == []


def test_only_a_higher_effort_retunes(fleet):
    fleet.plans.publish(tuned(gemm(8)))
    outcomes = [queue(fleet, 8, effort=effort).counts for effort in ("quick", "standard", "exhaustive", "exhaustive")]
    assert outcomes == [{"tuned": 1}, {"tuned": 1}, {"queued": 1}, {"waiting": 1}]


def test_a_forgotten_record_is_tuned_again_and_a_later_releases_is_left(fleet):
    fleet.plans.publish(tuned(gemm(8)))
    fleet.plans.forget("cpu", [problem_key(gemm(8))])
    fleet.cache.hset("pretune:plans:cpu", problem_key(gemm(9)), b"\x92\x02\xc0")
    assert list(queue(fleet, 8, 9).outcomes.values()) == ["queued", "tuned"]


def test_effort_raised_while_a_job_runs_makes_it_run_again(fleet, jobs):
    queue(fleet, 8)
    first = jobs.claim("worker", 60)
    queue(fleet, 8, effort="exhaustive")
    jobs.finish("worker", first, None, 0)
    assert (first.effort, jobs.claim("worker", 60).effort) == ("quick", "exhaustive")


def test_a_claim_whose_reply_was_lost_gets_the_same_job(fleet, jobs):
    queue(fleet, 1, 2)
    assert jobs.claim("worker", 60) == jobs.claim("worker", 60)
    assert (jobs.counts().queued, jobs.counts().running) == (1, 1)


def test_a_silent_workers_job_keeps_its_bars_and_is_no_longer_its_to_change(fleet, jobs):
    queue(fleet, 8)
    claim = jobs.claim("silent", 0)
    jobs.bar("silent", claim.key, {"0123456789ab": "crashed"})
    eventually(lambda: jobs.beat("other", 60, ready=True))
    assert jobs.claim("other", 60).barred == {"0123456789ab": "crashed"}
    jobs.fail("silent", claim.key, Failure("error", "late"), 1)
    jobs.release("silent", claim.key, "busy")
    jobs.finish("silent", claim, None, 1)
    assert (jobs.states([claim.key]), jobs.counts().running, jobs.counts().workers) == (["running"], 1, 1)


def test_a_late_result_ends_a_job_that_nobody_else_has_taken(fleet, jobs):
    queue(fleet, 8)
    claim = jobs.claim("slow", 60)
    jobs.leave("slow", alive=False)
    for _ in range(2):
        jobs.finish("slow", claim, tuned(gemm(8)).record, 1)
    assert (jobs.states([claim.key]), jobs.counts().queued, jobs.counts().totals["tuned"]) == ([None], 0, 1)


def test_stopping_cleanly_never_uses_up_a_jobs_tries(fleet, jobs):
    queue(fleet, 8)
    for _ in range(5):
        jobs.claim("worker", 60)
        jobs.leave("worker", alive=True)
        jobs.release("worker", jobs.claim("worker", 60).key, "busy")
    assert (jobs.counts().queued, jobs.counts().failed) == (1, {})


def test_a_job_that_meets_a_busy_device_lets_the_others_of_its_priority_by(fleet, jobs):
    queue(fleet, 1, 2)
    queue(fleet, 3, priority="bulk")
    jobs.release("worker", jobs.claim("worker", 60).key, "busy")
    assert drain(jobs) == [2, 1, 3]


def test_a_long_failure_keeps_both_ends(fleet, jobs):
    queue(fleet, 8)
    key = jobs.claim("worker", 60).key
    jobs.fail("worker", key, Failure("error", "first\udcff" + "é" * 100_000 + "last"), 1)
    [failure] = jobs.states([key])
    assert failure.detail.startswith("first") and failure.detail.endswith("last") and len(failure.detail) < 4100


def test_a_budget_is_charged_an_estimate_and_then_the_real_time(fleet, jobs):
    budget = DailyBudget(daily_s=10, estimate_s=4)
    assert queue(fleet, 1, 2, 3, budget=budget).counts == {"queued": 2, "over_budget": 1}
    jobs.finish("worker", jobs.claim("worker", 60), None, 0.5)
    assert jobs.counts().spent_today_s == 4.5
    assert queue(fleet, 3, 4, budget=budget).counts == {"queued": 1, "over_budget": 1}
    jobs.cancel(jobs.keys("queued"))
    assert jobs.counts().spent_today_s == 0.5


def test_a_follower_is_told_of_a_job_that_vanished(fleet, jobs):
    progress = Progress(fleet, queue(fleet, 1, 2))
    jobs.cancel([problem_key(gemm(2))])
    progress.poll()
    assert (progress.pending, progress.failures) == ([problem_key(gemm(1))], {problem_key(gemm(2)): VANISHED})


def test_following_succeeds_only_if_every_record_is_there_at_the_end(fleet, jobs):
    fleet.plans.publish(tuned(gemm(1)))
    progress = Progress(fleet, queue(fleet, 1, 2, 3))

    def finish_one():
        if claim := jobs.claim("worker", 60):
            fleet.cache.delete("pretune:plans:cpu")
            fleet.plans.publish(tuned(unpack(claim.spec, Spec, "job").problem))
            jobs.finish("worker", claim, None, 0)

    follow([progress], finish_one)
    assert (progress.total, progress.failures) == (3, {problem_key(gemm(m)): VANISHED for m in (1, 2)})


def test_a_gpu_lease_has_one_holder_on_a_machine_and_in_a_fleet(fleet):
    gpu = str(uuid.uuid4())
    ours, without_redis, key = GpuLease(fleet.queue, gpu, 60), GpuLease(None, gpu, 60), f"pretune:gpu:{gpu}"
    assert ours.take() and not without_redis.take()
    assert 0 < fleet.queue.ttl(key) <= 60
    ours.release()
    assert without_redis.take() and not ours.take()
    without_redis.release()

    assert ours.take()
    fleet.queue.set(key, "another pod")
    ours.renew()
    assert ours.lost
    ours.release()
    assert fleet.queue.get(key) == b"another pod" and not ours.take()
    ours.release()
