"""One target's jobs in this process's memory, for the workers of `pretune tune`."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping

from pretune.jobs.job import MAX_TRIES, Claim, Failure
from pretune.producer.submit import Submission
from pretune.schema.problem import problem_key
from pretune.schema.record import Record
from pretune.schema.wire import pack


class JobList:
    """It answers a Runner as a JobStore does. `plan_more` schedules what a budget left, given the seconds spent."""

    def __init__(self, submission: Submission, pytorch: str, plan_more: Callable[[float], Submission]) -> None:
        self.submission, self.tuned = submission, 0
        self.failures: dict[str, Failure] = {}
        self._pytorch, self._plan_more = pytorch, plan_more
        self._waiting: deque[Claim] = deque()
        self._running: dict[str, tuple[Claim, float]] = {}  # by worker, with the time at which it began
        self._tries: Counter[bytes] = Counter()
        self._spent_s = 0.0
        self._lock = threading.RLock()
        self._line_up(submission)

    @property
    def pending(self) -> list[str]:
        with self._lock:
            return [claim.key for claim in (*self._waiting, *(claim for claim, _ in self._running.values()))]

    @property
    def total(self) -> int:
        return self.tuned + len(self.failures) + len(self.pending)

    @property
    def out_of_time(self) -> bool:
        """Never before a job is tuned, or a run could end with nothing, time after time."""
        with self._lock:
            spent_s = self._spent_s + sum(time.monotonic() - began for _, began in self._running.values())
        budget_s = self.submission.order.budget_s
        return bool(self.tuned) and budget_s is not None and spent_s >= budget_s

    def leave_the_rest(self) -> None:
        self.submission.outcomes |= dict.fromkeys(self.pending, "over_budget")

    def pytorch(self) -> str:
        return self._pytorch

    def claim(self, worker: str, lease_s: float) -> Claim | None:
        with self._lock:
            if not self._waiting:
                return None
            self._running[worker] = self._waiting.popleft(), time.monotonic()
            return self._running[worker][0]

    def bar(self, worker: str, key: str, barred: Mapping[str, str]) -> None:
        with self._lock:
            claim, began = self._running[worker]
            self._running[worker] = claim._replace(barred=dict(barred)), began

    def finish(self, worker: str, claim: Claim, record: Record | None, seconds: float) -> None:
        with self._lock:
            self.tuned += 1
            self._end(worker, seconds)

    def fail(self, worker: str, key: str, failure: Failure, seconds: float, *, final: bool = True) -> None:
        with self._lock:
            claim, _ = self._running[worker]
            self._tries[claim.spec] += 1
            if final or self._tries[claim.spec] >= MAX_TRIES:
                self.failures[key] = failure
            else:
                self._waiting.appendleft(claim)
            self._end(worker, seconds if self.tuned else 0)

    def release(self, worker: str, key: str, why: str) -> None:
        with self._lock:
            self._waiting.append(self._running.pop(worker)[0])

    def _end(self, worker: str, seconds: float) -> None:
        self._spent_s += seconds
        del self._running[worker]
        if not (self._waiting or self.out_of_time) and "over_budget" in self.submission.outcomes.values():
            self._line_up(self._plan_more(self._spent_s))

    def _line_up(self, planned: Submission) -> None:
        self.submission.outcomes |= planned.outcomes
        self.submission.estimates |= planned.estimates
        for problem in planned.chosen():
            key, order = problem_key(problem), planned.order
            self._waiting.append(Claim(key, pack(planned.spec(problem)), order.effort_of(key), {}, 0))
