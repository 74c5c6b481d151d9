"""Following submitted jobs to their ends."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from redis import RedisError
from redis.exceptions import NoPermissionError

from pretune.cache.reading import Miss, batches
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import Failure
from pretune.jobs.needs import needs_job, needs_tuning
from pretune.producer.budget import submit_best_first
from pretune.producer.submit import Submission

OUTAGE_S = 120.0
_NO_JOB = ("planned", "over_budget")
VANISHED = Failure("lost", "the job was cancelled, its record forgotten, or Redis lost its data; submit it again")


class Progress:
    """Where one submission stands."""

    def __init__(self, fleet: Fleet, submission: Submission) -> None:
        self.submission = submission
        self.pending = [key for key, outcome in submission.outcomes.items() if outcome not in ("tuned", *_NO_JOB)]
        self._followed = set(self.pending)
        self.failures: dict[str, Failure] = {}
        self._ticket = submission.ticket
        self._fleet = fleet
        self._jobs = fleet.jobs(submission.target_id)
        self._spent_s, self._running, self._polled_at = 0.0, 0, time.monotonic()

    @property
    def total(self) -> int:
        return len(self._followed)

    @property
    def tuned(self) -> int:
        return self.total - len(self.pending) - len(self.failures)

    @property
    def spent_s(self) -> float:
        """The GPU time of its jobs, by how many were seen running at each poll."""
        return self._spent_s + self._running * (time.monotonic() - self._polled_at)

    @property
    def out_of_time(self) -> bool:
        budget_s = self.submission.order.budget_s
        return budget_s is not None and self.spent_s >= budget_s

    def poll(self) -> None:
        if self._ticket and not self._fleet.inbox.has_passed(self._ticket):
            return
        self._ticket, pending, running, pytorch = None, [], 0, self._jobs.pytorch()
        for keys in batches(self.pending):
            states = dict(zip(keys, self._jobs.states(keys, self.submission.problems), strict=True))
            pending += [key for key, state in states.items() if isinstance(state, str)]
            running += sum(state == "running" for state in states.values())
            self.failures |= {key: state for key, state in states.items() if isinstance(state, Failure)}
            over = [key for key, state in states.items() if state is None]
            for key, stored in self._fleet.plans.by_key(self.submission.target_id, over):
                problem, effort = self.submission.problems.get(key), self.submission.order.effort_of(key)
                if self.out_of_time and problem and needs_job(problem, stored, effort, pytorch):
                    self._leave(key)
                elif needs_tuning(problem, stored, effort):
                    untrusted = isinstance(stored, Miss) and stored.reason == "untrusted" and stored.detail
                    self.failures[key] = Failure("lost", untrusted) if untrusted else VANISHED
        self.pending = pending
        self._spent_s, self._running, self._polled_at = self.spent_s, running, time.monotonic()

    def keep_to_budget(self) -> None:
        """Once the time is spent, take back the jobs that have not started. If they all end early, queue more."""
        submission = self.submission
        if submission.order.budget_s is None or submission.order.dry_run:
            return
        if self.failures and not (self.pending or self.tuned):  # or a slow failure would take every run's time
            self._spent_s = 0.0
        if self.out_of_time:
            with suppress(NoPermissionError):  # the role `producer` has only its estimates to go by
                self._jobs.cancel([key for key in self.pending if submission.outcomes[key] == "queued"])
            for key in [key for key in self.pending if submission.outcomes[key] == "waiting"]:  # another submit's
                self.pending.remove(key)
                self._leave(key)
        elif not self.pending:
            calls, order = submission.rest(self.spent_s)
            if calls:
                more = submit_best_first(self._fleet, submission.target_id, calls, order)
                submission.outcomes |= more.outcomes
                submission.estimates |= more.estimates
                self.pending = [key for key, outcome in more.outcomes.items() if outcome not in ("tuned", *_NO_JOB)]
                self._followed.update(self.pending)
                self._ticket = more.ticket

    def _leave(self, key: str) -> None:
        self.submission.outcomes[key] = "over_budget"
        self._followed.discard(key)

    def look_again(self) -> None:
        """Take up again the problems whose records have gone since they were seen, as in a flush or a failover."""
        submission, unsettled = self.submission, {*self.pending, *self.failures}
        seen = (key for key, outcome in submission.outcomes.items() if outcome not in _NO_JOB and key not in unsettled)
        stored = self._fleet.plans.by_key(submission.target_id, seen)
        gone = [
            key
            for key, found in stored
            if needs_tuning(submission.problems.get(key), found, submission.order.effort_of(key))
        ]
        self.pending += gone
        self._followed.update(gone)


def follow(progresses: Sequence[Progress], on_poll: Callable[[], None], timeout_s: float | None = None) -> bool:
    """Whether each problem failed or had its record before the timeout. Redis may be away for OUTAGE_S at a time."""
    reached_at, done = time.monotonic(), False
    deadline = math.inf if timeout_s is None else reached_at + timeout_s
    while True:
        started = time.monotonic()
        try:
            done = _all_ended(progresses)
            reached_at = time.monotonic()
        except RedisError:
            if time.monotonic() >= min(reached_at + OUTAGE_S, deadline):
                raise
        # Asking after many jobs takes long, and must leave Redis and this machine mostly to others.
        resume_at = min(time.monotonic() + min(20 * (time.monotonic() - started), 10), deadline)
        on_poll()
        if done or time.monotonic() >= deadline:
            return done
        time.sleep(0.1)
        while time.monotonic() < resume_at:
            on_poll()
            time.sleep(0.1)


def _all_ended(progresses: Sequence[Progress]) -> bool:
    for progress in progresses:
        progress.poll()
        progress.keep_to_budget()
    if not any(progress.pending for progress in progresses):
        for progress in progresses:
            progress.look_again()
            progress.poll()
    return not any(progress.pending for progress in progresses)
