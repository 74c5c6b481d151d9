"""Following submitted jobs to their ends."""

import math
import time
from collections.abc import Callable, Sequence

from redis import RedisError

from pretune.cache.reading import Miss, batches
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import Failure, lacks_baseline, needs_tuning
from pretune.producer.submit import Submission

OUTAGE_S = 120.0
VANISHED = Failure("lost", "the job was cancelled, its record forgotten, or Redis lost its data; submit it again")


class Progress:
    """Where one submission stands."""

    def __init__(self, fleet: Fleet, submission: Submission) -> None:
        self.submission = submission
        self.pending = [key for key, outcome in submission.outcomes.items() if outcome not in ("tuned", "over_budget")]
        self._followed = set(self.pending)
        self.failures: dict[str, Failure] = {}
        self.incomplete = 0  # jobs that ended, and left a record with no baseline
        self._ticket = submission.ticket
        self._fleet = fleet
        self._jobs = fleet.jobs(submission.target_id)

    @property
    def total(self) -> int:
        return len(self._followed)

    def poll(self) -> None:
        if self._ticket and not self._fleet.inbox.has_passed(self._ticket):
            return
        self._ticket, pending = None, []
        for keys in batches(self.pending):
            states = dict(zip(keys, self._jobs.states(keys), strict=True))
            pending += [key for key, state in states.items() if isinstance(state, str)]
            self.failures |= {key: state for key, state in states.items() if isinstance(state, Failure)}
            over = [key for key, state in states.items() if state is None]
            for key, stored in self._fleet.plans.by_key(self.submission.target_id, over):
                if needs_tuning(stored, self.submission.effort):
                    untrusted = isinstance(stored, Miss) and stored.reason == "untrusted" and stored.detail
                    self.failures[key] = Failure("lost", untrusted) if untrusted else VANISHED
        self.pending = pending

    def look_again(self) -> None:
        """Take up again the problems whose records have gone since they were seen, as in a flush or a failover."""
        submission, unsettled = self.submission, {*self.pending, *self.failures}
        seen = (
            key for key, outcome in submission.outcomes.items() if outcome != "over_budget" and key not in unsettled
        )
        gone, self.incomplete = [], 0
        for key, stored in self._fleet.plans.by_key(submission.target_id, seen):
            if needs_tuning(stored, submission.effort):
                gone.append(key)
            elif key in self._followed and lacks_baseline(stored):
                self.incomplete += 1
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
    if not any(progress.pending for progress in progresses):
        for progress in progresses:
            progress.look_again()
            progress.poll()
    return not any(progress.pending for progress in progresses)
