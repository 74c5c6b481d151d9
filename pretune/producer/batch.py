"""The handle on what one call of a producer submitted."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from redis.exceptions import NoPermissionError

from pretune.jobs.fleet import Fleet, plain_errors
from pretune.jobs.job import Failure
from pretune.producer.follow import Progress, follow
from pretune.producer.options import amount
from pretune.producer.submit import Submission
from pretune.schema.errors import PretuneError
from pretune.schema.problem import Problem
from pretune.schema.record import Record


class WaitTimeout(PretuneError, TimeoutError):
    """The time ran out. The jobs go on, and may be waited for again."""


class JobResult(NamedTuple):
    """A problem on a target. With neither a record nor a failure it is pending, left by a budget, or of a dry run."""

    target: str
    key: str
    problem: Problem | None  # None only for a retried job that cannot be read
    record: Record | None
    failure: Failure | None


class JobEstimate(NamedTuple):
    target: str
    key: str
    problem: Problem
    seconds: float  # of GPU time
    left: bool  # by a budget


class Batch:
    def __init__(self, fleet: Fleet, submissions: Sequence[Submission], notes: Sequence[str] = ()) -> None:
        self.submissions = submissions
        self.progresses = [Progress(fleet, submission) for submission in submissions]  # one for each target
        self.notes = notes  # what a workload's reader assumed, and targets that are stale
        self._fleet = fleet

    def wait(self, timeout: float | None = None, on_poll: Callable[[], None] = lambda: None) -> Self:
        """Return when each problem has its record or has failed. After `timeout` seconds, raise WaitTimeout."""
        timeout = None if timeout is None else amount("timeout", timeout, "seconds", most=math.inf)
        with plain_errors():
            if not follow(self.progresses, on_poll, timeout):
                pending = sum(len(progress.pending) for progress in self.progresses)
                raise WaitTimeout(f"{pending} jobs have not ended after {timeout:g} s; they stay in the fleet's queue")
        return self

    def results(self) -> list[JobResult]:
        """Each problem on each target as it stands now, in the order submitted."""
        results = []
        with plain_errors():
            for progress in self.progresses:
                progress.look_again()
                progress.poll()
                submission, pending = progress.submission, set(progress.pending)
                for key, stored in self._fleet.plans.by_key(submission.target_id, submission.outcomes):
                    failure = progress.failures.get(key)
                    record = stored if isinstance(stored, Record) and not failure and key not in pending else None
                    if not isinstance(stored, Record) and stored.reason == "newer":
                        failure = Failure("newer", stored.detail)
                    results.append(JobResult(submission.target_id, key, submission.problems.get(key), record, failure))
        return results

    def estimates(self) -> list[JobEstimate]:
        """The jobs of each target, best first."""
        return [
            JobEstimate(
                submission.target_id, key, each.problem, each.tuning_s, submission.outcomes[key] == "over_budget"
            )
            for submission in self.submissions
            for key, each in submission.estimates.items()
        ]

    def failures(self) -> list[JobResult]:
        return [result for result in self.results() if result.failure]

    def cancel(self) -> int:
        """Remove the jobs that this batch queued, unless they are running, and say how many. Others' jobs stay."""
        cancelled = 0
        with plain_errors():
            for submission in self.submissions:
                ours = [key for key, outcome in submission.outcomes.items() if outcome == "queued"]
                try:
                    cancelled += self._fleet.jobs(submission.target_id).cancel(ours)
                except NoPermissionError as error:
                    raise PretuneError("this Redis user may not cancel jobs; that takes the role `fleet`") from error
        return cancelled
