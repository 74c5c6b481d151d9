"""The fleet's state as Prometheus metrics."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram

from pretune.jobs.inbox import InboxState
from pretune.jobs.job import REASONS, SECONDS_BUCKETS
from pretune.monitoring.overview import TargetState

Kind = type[Counter | Gauge]

# Any runtime may write a count under any name, so only these become labels.
EVENTS = ("hits", "misses", "fallbacks", "timeouts", "damaged", "range_hits")
_LABEL_VALUES = {"reason": REASONS, "event": EVENTS}


def _speedup(state: TargetState) -> float | None:
    totals = state.jobs.totals
    return math.exp(totals["log_served_speedup"] / totals["baselines"]) if totals.get("baselines") else None


def _hit_ratio(state: TargetState) -> float | None:
    hits = state.runtime.get("hits", 0)
    lookups = hits + state.runtime.get("misses", 0)
    return hits / lookups if lookups else None


_BY_TARGET: list[tuple[Kind, str, str, Callable[[TargetState], float | None]]] = [
    (Gauge, "workers", "Workers with a live lease.", lambda s: s.jobs.workers),
    (Gauge, "workers_unready", "Workers whose device is failing.", lambda s: s.jobs.unready),
    (Gauge, "jobs_queued", "Jobs waiting for a worker.", lambda s: s.jobs.queued),
    (Gauge, "jobs_running", "Jobs that a worker holds.", lambda s: s.jobs.running),
    (Counter, "jobs_tuned_total", "Searches that stored a record.", lambda s: s.jobs.totals.get("tuned", 0)),
    (Counter, "ranges_tuned_total", "Of those, a family's.", lambda s: s.jobs.totals.get("families", 0)),
    (Gauge, "speedup_ratio", "Geometric mean of baseline time over served time.", _speedup),
    (Gauge, "records", "Problems with a stored record.", lambda s: s.known.records),
    (Gauge, "records_without_baseline", "Records yet to be completed.", lambda s: s.known.without_baseline),
    (Gauge, "misses", "Distinct problems that runtimes missed.", lambda s: s.misses),
    (Gauge, "runtime_hit_ratio", "Hits over hits and misses, over all time.", _hit_ratio),
    (Gauge, "version_mismatch", "1 if runtimes miss, and only other versions are served.", lambda s: bool(s.mismatch)),
    (Gauge, "budget_spent_seconds", "GPU time charged to today's misses.", lambda s: s.jobs.spent_today_s),
]
_BY_TARGET_AND_LABEL: list[tuple[Kind, str, str, str, Callable[[TargetState, str], float]]] = [
    (Gauge, "jobs_failed", "Jobs that stand failed.", "reason", lambda s, reason: s.jobs.failed.get(reason, 0)),
    (Counter, "job_failures_total", "Failures so far.", "reason", lambda s, r: s.jobs.totals.get(f"failures:{r}", 0)),
    (Counter, "runtime_events_total", "What runtimes counted.", "event", lambda s, event: s.runtime.get(event, 0)),
]


@dataclass
class FleetMetrics:
    """One reading of the fleet, as a Prometheus collector. The defaults stand for a Redis that cannot be read."""

    states: Sequence[TargetState] = ()
    memory_ratio: float | None = None
    inbox: InboxState | None = None

    def text(self) -> str:
        return generate_latest(self).decode()

    def collect(self) -> Iterator[Metric]:
        yield Gauge("pretune_redis_up", "1 if Redis could be read.", self.inbox is not None)
        yield Gauge("pretune_redis_memory_ratio", "Redis's used memory over its maxmemory.", self.memory_ratio)
        if inbox := self.inbox:
            waiting = inbox.waiting + sum(inbox.parked.values())
            yield Gauge("pretune_inbox_messages", "Messages that wait to become jobs.", waiting)
            yield Counter("pretune_inbox_refused_total", "Messages that were refused.", inbox.refused)
        for kind, name, meaning, read in _BY_TARGET:
            metric = kind(f"pretune_{name}", meaning, labels=["target"])
            for state in self.states:
                if (figure := read(state)) is not None:
                    metric.add_metric([state.known.id], figure)
            yield metric
        for kind, name, meaning, label, count in _BY_TARGET_AND_LABEL:
            metric = kind(f"pretune_{name}", meaning, labels=["target", label])
            for state in self.states:
                for value in _LABEL_VALUES[label]:
                    metric.add_metric([state.known.id, value], count(state, value))
            yield metric
        yield self._job_durations()

    def _job_durations(self) -> Histogram:
        metric = Histogram("pretune_job_duration_seconds", "Time taken by a job that was tuned.", labels=["target"])
        edges = [*map(str, SECONDS_BUCKETS), "+Inf"]
        for state in self.states:
            totals = state.jobs.totals
            counts = accumulate(totals.get(f"seconds:{edge}", 0) for edge in edges)
            metric.add_metric([state.known.id], list(zip(edges, counts, strict=True)), totals.get("seconds", 0))
        return metric
