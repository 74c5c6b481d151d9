"""The fleet's state in Prometheus's text format."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from pretune.jobs.inbox import InboxState
from pretune.jobs.job import REASONS, SECONDS_BUCKETS
from pretune.monitoring.overview import TargetState

Sample = tuple[str, str, float]  # what follows the metric's name, its labels after the target, and its value
Read = Callable[[TargetState], Iterable[Sample]]

# Any runtime may write a count under any name, so only these become labels.
EVENTS = ("hits", "misses", "fallbacks", "timeouts", "damaged", "range_hits")


def _one(value: Callable[[TargetState], float | None]) -> Read:
    return lambda state: [] if (number := value(state)) is None else [("", "", number)]


def _each(label: str, names: Sequence[str], value: Callable[[TargetState, str], float]) -> Read:
    return lambda state: [("", f',{label}="{name}"', value(state, name)) for name in names]


def _job_seconds(state: TargetState) -> Iterator[Sample]:
    totals, so_far = state.jobs.totals, 0.0
    for edge in (*SECONDS_BUCKETS, "+Inf"):
        so_far += totals.get(f"seconds:{edge}", 0)
        yield "_bucket", f',le="{edge}"', so_far
    yield "_sum", "", totals.get("seconds", 0)
    yield "_count", "", so_far


def _speedup(state: TargetState) -> float | None:
    totals = state.jobs.totals
    return math.exp(totals["log_served_speedup"] / totals["baselines"]) if totals.get("baselines") else None


def _hit_ratio(state: TargetState) -> float | None:
    hits = state.runtime.get("hits", 0)
    lookups = hits + state.runtime.get("misses", 0)
    return hits / lookups if lookups else None


METRICS: list[tuple[str, str, str, Read]] = [
    ("workers", "gauge", "Workers with a live lease.", _one(lambda s: s.jobs.workers)),
    ("workers_unready", "gauge", "Workers whose device is failing.", _one(lambda s: s.jobs.unready)),
    ("jobs_queued", "gauge", "Jobs waiting for a worker.", _one(lambda s: s.jobs.queued)),
    ("jobs_running", "gauge", "Jobs that a worker holds.", _one(lambda s: s.jobs.running)),
    ("jobs_failed", "gauge", "Jobs that stand failed.", _each("reason", REASONS, lambda s, r: s.jobs.failed.get(r, 0))),
    ("jobs_tuned_total", "counter", "Searches that stored a record.", _one(lambda s: s.jobs.totals.get("tuned", 0))),
    ("ranges_tuned_total", "counter", "Of those, a family's.", _one(lambda s: s.jobs.totals.get("families", 0))),
    (
        "job_failures_total",
        "counter",
        "Jobs that have failed.",
        _each("reason", REASONS, lambda s, reason: s.jobs.totals.get(f"failures:{reason}", 0)),
    ),
    ("job_duration_seconds", "histogram", "Time taken by a job that was tuned.", _job_seconds),
    ("speedup_ratio", "gauge", "Geometric mean of baseline time over served time.", _one(_speedup)),
    ("records", "gauge", "Problems with a stored record.", _one(lambda s: s.known.records)),
    ("records_without_baseline", "gauge", "Records yet to be completed.", _one(lambda s: s.known.without_baseline)),
    ("misses", "gauge", "Distinct problems that runtimes missed.", _one(lambda s: s.misses)),
    (
        "runtime_events_total",
        "counter",
        "What runtimes counted.",
        _each("event", EVENTS, lambda s, e: s.runtime.get(e, 0)),
    ),
    ("runtime_hit_ratio", "gauge", "Hits over hits and misses, over all time.", _one(_hit_ratio)),
    (
        "version_mismatch",
        "gauge",
        "1 if runtimes miss, and only other library versions are served.",
        _one(lambda s: bool(s.mismatch)),
    ),
    ("budget_spent_seconds", "gauge", "GPU time charged to today's misses.", _one(lambda s: s.jobs.spent_today_s)),
]


def exposition(
    states: Sequence[TargetState] | None, memory_ratio: float | None = None, inbox: InboxState | None = None
) -> str:
    """None stands for a Redis that cannot be read. Target ids need no escaping: they have been parsed."""
    waiting = inbox and inbox.waiting + sum(inbox.parked.values())
    lines = []
    for name, kind, meaning, figure in (
        ("redis_up", "gauge", "1 if Redis could be read.", states is not None),
        ("redis_memory_ratio", "gauge", "Redis's used memory over its maxmemory.", memory_ratio),
        ("inbox_messages", "gauge", "Messages that wait to become jobs.", waiting),
        ("inbox_refused_total", "counter", "Messages that were refused.", inbox and inbox.refused),
    ):
        lines += _heading(name, kind, meaning)
        lines += [] if figure is None else [f"pretune_{name} {figure:.15g}"]
    for name, kind, meaning, read in METRICS:
        lines += _heading(name, kind, meaning)
        for state in states or ():
            for suffix, labels, value in read(state):
                lines.append(f'pretune_{name}{suffix}{{target="{state.known.id}"{labels}}} {value:.15g}')
    return "\n".join([*lines, ""])


def _heading(name: str, kind: str, meaning: str) -> list[str]:
    return [f"# HELP pretune_{name} {meaning}", f"# TYPE pretune_{name} {kind}"]
