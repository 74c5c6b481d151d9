"""Workers that are killed, stopped or slow."""

import os
import signal
import time

from pretune.schema.record import Record
from tests.support.faults.sitecustomize import HELD, KILLS_WORKER
from tests.support.fleet import descendants, outcome, queue, running
from tests.support.redis_server import eventually


def holder_of_the_held_job(fleet, lab, workers):
    lab.switch("hold")
    queue(fleet, HELD)
    [(_, device)] = eventually(lambda: lab.searches(HELD))
    return next(worker for worker in workers if device in descendants(worker.pid))


def test_the_job_of_a_killed_machine_runs_elsewhere(fleet, jobs, lab):
    holder = holder_of_the_held_job(fleet, lab, lab.workers(2))
    worker, device = descendants(holder.pid)
    holder.send_signal(signal.SIGSTOP)  # so that it neither replaces the worker nor has it stop cleanly
    os.kill(worker, signal.SIGKILL)
    holder.kill()
    eventually(lambda: not running(device))
    lab.switch("hold", False)
    assert isinstance(outcome(fleet, HELD), Record)
    assert (len(lab.searches(HELD)), jobs.counts().workers) == (2, 1)


def test_sigterm_requeues_the_job_without_waiting_for_a_lease(fleet, jobs, lab):
    worker = holder_of_the_held_job(fleet, lab, [lab.worker(lease=3600)])
    family = descendants(worker.pid)
    worker.terminate()
    assert worker.wait(30) == 0
    counts = jobs.counts()
    assert (counts.queued, counts.running, counts.workers) == (1, 0, 0)
    assert len(family) == 2 and not any(map(running, family))


def test_a_job_that_outlasts_its_lease_runs_once(fleet, jobs, lab):
    holder_of_the_held_job(fleet, lab, lab.workers(2, lease=3))
    time.sleep(7)
    assert jobs.counts().running == 1
    lab.switch("hold", False)
    assert isinstance(outcome(fleet, HELD), Record)
    assert len(lab.searches(HELD)) == 1


def test_a_job_that_kills_every_worker_fails_after_three_tries_and_can_be_retried(fleet, lab, cli):
    lab.worker(lease=3600)  # a replacement takes its predecessor's job back at once
    lab.switch("lethal")
    queue(fleet, KILLS_WORKER, 8)
    failure = outcome(fleet, KILLS_WORKER)
    assert failure.reason == "lost" and "after 3 tries" in failure.detail
    assert len(lab.searches(KILLS_WORKER)) == 3
    assert isinstance(outcome(fleet, 8), Record)

    lab.switch("lethal", False)
    assert queue(fleet, KILLS_WORKER).counts == {"failed": 1}
    retried = cli("submit", "--retry-failed", "--wait")
    assert (retried.status, retried.out) == (0, "cpu: 1 queued\ncpu: 1 tuned, 0 failed\n")


def test_a_stuck_worker_fails_its_liveness_probe_and_is_replaced(fleet, lab):
    worker = holder_of_the_held_job(fleet, lab, [lab.worker()])
    assert worker.probe("/live") == 200
    os.kill(descendants(worker.pid)[0], signal.SIGSTOP)
    eventually(lambda: worker.probe("/live") == 503, 60)
    lab.switch("hold", False)
    assert isinstance(outcome(fleet, HELD), Record)
    assert worker.probe("/live") == 200


def test_a_worker_stops_even_if_redis_is_silent(fleet, lab, redis_server):
    worker = holder_of_the_held_job(fleet, lab, [lab.worker()])
    family = descendants(worker.pid)
    with redis_server.paused():
        worker.terminate()
        assert worker.wait(30) == 0
        eventually(lambda: not any(map(running, family)))
