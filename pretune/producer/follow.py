"""Following submitted jobs to their ends."""

import time
from collections.abc import Callable, Sequence

from redis import RedisError

from pretune.cache.reading import batches
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import Failure, needs_tuning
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
        self._fleet = fleet
        self._jobs = fleet.jobs(submission.target_id)

    @property
    def total(self) -> int:
        return len(self._followed)

    def poll(self) -> None:
        pending = []
        for keys in batches(self.pending):
            states = dict(zip(keys, self._jobs.states(keys), strict=True))
            pending += [key for key, state in states.items() if isinstance(state, str)]
            self.failures |= {key: state for key, state in states.items() if isinstance(state, Failure)}
            over = [key for key, state in states.items() if state is None]
            for key, stored in self._fleet.plans.by_key(self.submission.target_id, over):
                if needs_tuning(stored, self.submission.effort):
                    self.failures[key] = VANISHED
        self.pending = pending

    def look_again(self) -> None:
        """Take up again the problems whose records have gone since they were seen, as in a flush or a failover."""
        outcomes = self.submission.outcomes
        seen = (key for key, outcome in outcomes.items() if outcome != "over_budget" and key not in self.failures)
        stored = self._fleet.plans.by_key(self.submission.target_id, seen)
        self.pending = [key for key, found in stored if needs_tuning(found, self.submission.effort)]
        self._followed.update(self.pending)


def follow(progresses: Sequence[Progress], on_poll: Callable[[], None], outage_s: float = OUTAGE_S) -> None:
    """Return when each problem has failed or has its record. Redis may be away for `outage_s` at a time."""
    reached_at, done = time.monotonic(), False
    while True:
        started = time.monotonic()
        try:
            for progress in progresses:
                progress.poll()
            if not any(progress.pending for progress in progresses):
                for progress in progresses:
                    progress.look_again()
                done = not any(progress.pending for progress in progresses)
            reached_at = time.monotonic()
        except RedisError:
            if time.monotonic() - reached_at > outage_s:
                raise
        # Asking after many jobs takes long, and must leave Redis and this machine mostly to others.
        resume_at = time.monotonic() + min(20 * (time.monotonic() - started), 10)
        on_poll()
        if done:
            return
        time.sleep(0.1)
        while time.monotonic() < resume_at:
            on_poll()
            time.sleep(0.1)
