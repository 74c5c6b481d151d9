"""One target's jobs in Redis. These records are the truth; a Celery message only wakes a worker."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any, Literal

import msgspec
from redis import Redis

from pretune.cache.keys import celery_queue
from pretune.cache.reading import batches
from pretune.jobs.job import (
    MAX_DETAIL_CHARACTERS,
    PRIORITIES,
    REASONS,
    SECONDS_BUCKETS,
    Claim,
    DailyBudget,
    Failure,
    Priority,
    Spec,
    queue_name,
    sizes_text,
)
from pretune.jobs.needs import ANY_PYTORCH
from pretune.schema.errors import DamagedData
from pretune.schema.problem import Problem, problem_key
from pretune.schema.ranges import served_speedup
from pretune.schema.record import EFFORTS, Effort, Record, release_of
from pretune.schema.wire import pack, unpack

Enqueued = Literal["queued", "waiting", "failed", "over_budget"]
State = Literal["queued", "running"] | Failure | None  # None once it is tuned, cancelled, or lost with Redis's data

_SCRIPT = files("pretune.jobs").joinpath("jobs.lua").read_text()
_EFFORT_BY_RANK = {str(rank).encode(): effort for rank, effort in enumerate(EFFORTS)}


class Counts(msgspec.Struct, frozen=True):
    workers: int
    unready: int
    queued: int
    running: int
    failed: dict[str, int]  # by reason
    totals: dict[str, float]  # counters that only grow
    spent_today_s: float  # by jobs with a budget


class JobStore:
    def __init__(self, client: Redis, target_id: str) -> None:
        self.target_id = target_id
        self._client: Any = client
        self._prefix = f"pretune:jobs:{target_id}:"
        self._script = client.register_script(_SCRIPT)

    def _do(self, action: str, *arguments: str | bytes | float) -> Any:
        return self._script(args=(self._prefix, action, *arguments))

    def enqueue(
        self,
        specs: Sequence[Spec],
        effort: Effort,
        priority: Priority,
        *,
        retry_failed: bool = False,
        keep_spec: bool = False,
        budget: DailyBudget | None = None,
    ) -> list[Enqueued]:
        """Queue a batch of jobs. One that already waits can gain in effort and priority, and a family's in ranges.

        With a higher effort it also takes the new workspace limit, unless `keep_spec`.
        """
        jobs: list[Any] = [
            part for spec in specs for part in (problem_key(spec.problem), pack(spec), sizes_text(spec.problem))
        ]
        options = EFFORTS.index(effort), PRIORITIES.index(priority), int(retry_failed), int(keep_spec)
        return [word.decode() for word in self._do("enqueue", *options, *(budget or ("", 0)), *jobs)]

    def keys(self, state: Literal["queued", "failed"], most: int = 0) -> list[str]:
        """Queued jobs from the last in line, or failed ones from the newest. With `most` at 0, all of them."""
        return [key.decode() for key in self._client.zrevrange(self._prefix + state, 0, most - 1)]

    def retry(self, keys: Sequence[str], priority: Priority) -> int:
        return sum(self._do("retry", PRIORITIES.index(priority), *batch) for batch in batches(keys))

    def cancel(self, keys: Sequence[str]) -> int:
        """Remove those of these jobs that are queued or failed."""
        return sum(self._do("cancel", *batch) for batch in batches(keys))

    def states(self, keys: Sequence[str], problems: Mapping[str, Problem] = {}) -> list[State]:
        """A family's failure is left out if `problems` has a range for its key that is not among those that failed."""
        states: list[State] = []
        for key, row in zip(keys, self._fields(keys, "state", "reason", "detail", "sizes"), strict=True):
            state, reason, detail, sizes = row
            if state != b"failed":
                states.append(state and state.decode())
            elif key in problems and sizes_text(problems[key]) not in (sizes or b"").split(b";"):
                states.append(None)
            else:
                states.append(Failure(reason.decode(), detail.decode()))
        return states

    def specs(self, keys: Sequence[str]) -> list[Spec | None]:
        specs: list[Spec | None] = []
        for packed, sizes in self._fields(keys, "spec", "sizes"):
            try:
                specs.append(unpack(packed or b"", Spec, "job").over(sizes))
            except ValueError:
                specs.append(None)
        return specs

    def _fields(self, keys: Sequence[str], *names: str) -> Any:
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.hmget(f"{self._prefix}job:{key}", names)
        return pipeline.execute()

    def counts(self) -> Counts:
        now, prefix = self._client.time()[0], self._prefix
        pipeline = self._client.pipeline()
        pipeline.zcount(prefix + "workers", now, "+inf").scard(prefix + "unready").zcard(prefix + "queued")
        pipeline.hlen(prefix + "held").hgetall(prefix + "counts").get(f"{prefix}spent:{now // 86400}")
        workers, unready, queued, running, stored, spent = pipeline.execute()
        totals = {name.decode(): float(value) for name, value in stored.items()}
        failed: dict[str, int] = {reason: n for reason in REASONS if (n := int(totals.pop(f"failed:{reason}", 0)))}
        return Counts(workers, min(unready, workers), queued, running, failed, totals, float(spent or 0))

    def claim(self, worker: str, lease_s: float) -> Claim | None:
        reply = self._do("claim", worker, lease_s)
        if reply is None:
            return None
        key, waiting, spec, effort, barred, sizes = reply
        effort = _EFFORT_BY_RANK.get(effort, EFFORTS[-1] if effort else EFFORTS[0])
        bars: dict[str, str] = {}
        with suppress(DamagedData):
            bars = unpack(barred or b"", dict[str, str], "job")
        return Claim(key.decode(), spec or b"", effort, bars, waiting, (sizes or b"").partition(b";")[0])

    def bar(self, worker: str, key: str, barred: Mapping[str, str]) -> None:
        self._do("bar", worker, key, pack(barred))

    def finish(self, worker: str, claim: Claim, record: Record | None, seconds: float) -> None:
        """The job is done: by `record`, or with None by a record that was there already."""
        amounts: dict[str, float] = {}
        if record is not None:
            bucket = next((edge for edge in SECONDS_BUCKETS if seconds <= edge), "+Inf")
            amounts = {"tuned": 1, "seconds": seconds, f"seconds:{bucket}": 1, "families": int(bool(record.ranges))}
            amounts |= {"baselines": 1, "log_served_speedup": math.log(served_speedup(record))}
        pairs: list[Any] = [part for pair in amounts.items() for part in pair]
        self._do("finish", worker, claim.key, EFFORTS.index(claim.effort), claim.sizes, seconds, *pairs)

    def fail(self, worker: str, key: str, failure: Failure, seconds: float, *, final: bool = True) -> None:
        """Unless it is final, the failure costs one of the job's three tries."""
        self._do("fail", worker, key, *_shortened(failure), seconds, int(final))

    def note_outcome(self, spec: Spec, effort: Effort, failure: Failure | None) -> None:
        """Of a job that ran outside this queue."""
        job = problem_key(spec.problem), pack(spec), sizes_text(spec.problem), EFFORTS.index(effort)
        self._do("note_outcome", *job, *(_shortened(failure) if failure else ()))

    def release(self, worker: str, key: str, why: str) -> None:
        """Put the job behind the others of its priority. It keeps its tries."""
        self._do("release", worker, key, why[:MAX_DETAIL_CHARACTERS].encode(errors="replace"))

    def setback(self) -> tuple[str, str] | None:
        """The key of the job that was last released, and why, if that was lately and the job has not ended."""
        if key := self._client.get(self._prefix + "setback"):
            [(state, why)] = self._fields([key.decode()], "state", "setback")
            if why and state != b"failed":
                return key.decode(), why.decode()
        return None

    def beat(self, worker: str, lease_s: float, *, ready: bool, pytorch: str = "") -> int:
        """Renew the worker's lease and requeue the jobs of silent workers. Returns how many jobs are queued."""
        return int(self._do("beat", worker, lease_s, int(ready), pytorch))

    def pytorch(self) -> str:
        """The latest version among the workers, or the last worker's if there is none now. It is "" for no PyTorch."""
        versions = (version.decode() for version in self._client.hgetall(self._prefix + "pytorch").values())
        return max(versions, key=release_of, default=ANY_PYTORCH)

    def leave(self, worker: str, *, alive: bool) -> None:
        """Remove the worker and requeue its job, which loses a try if the worker died."""
        self._do("leave", worker, int(alive))

    def workers(self) -> list[str]:
        """The names of those with a live lease."""
        now, leases = self._client.time()[0], self._client.zrange(self._prefix + "workers", 0, -1, withscores=True)
        return sorted(name.decode(errors="replace") for name, until in leases if until >= now)

    def clear(self) -> int:
        """Remove the jobs that no live worker holds, and say how many. With no worker left, every key goes."""
        self._do("reap")
        removed = self.cancel(self.keys("queued") + self.keys("failed"))
        self._do("drop_if_unused", *celery_queue(queue_name(self.target_id)))
        return removed


def _shortened(failure: Failure) -> tuple[str, bytes]:
    detail, half = failure.detail, MAX_DETAIL_CHARACTERS // 2
    if len(detail) > MAX_DETAIL_CHARACTERS:
        detail = f"{detail[:half]}\n...\n{detail[-half:]}"
    return failure.reason, detail.encode(errors="replace")
