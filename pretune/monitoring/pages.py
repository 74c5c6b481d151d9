"""The pages that `pretune metrics` serves: the fleet's figures for Prometheus, and each pool's demand for KEDA."""

import json
import logging
import math
from contextlib import suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4 as PROMETHEUS
from redis import RedisError, ResponseError

from pretune.jobs.fleet import STALE_AFTER_S, Fleet
from pretune.jobs.pools import pool_targets
from pretune.monitoring.exposition import FleetMetrics
from pretune.monitoring.http import Page
from pretune.monitoring.overview import overview
from pretune.producer.inbox import has_messages_for

log = logging.getLogger(__name__)


def answer(fleet: Fleet, path: str) -> Page:
    try:
        if path == "/metrics":
            metrics = FleetMetrics(overview(fleet), memory_ratio(fleet), fleet.inbox.state())
            return Page(200, metrics.text(), PROMETHEUS)
        if path.startswith("/pools/"):
            return Page(200, json.dumps(pool_demand(fleet, path.removeprefix("/pools/"))), "application/json")
    except RedisError as error:
        log.warning("cannot read Redis: %s", error)
        return Page(200, FleetMetrics().text(), PROMETHEUS) if path == "/metrics" else Page(503, "cannot read Redis\n")
    return Page(200, "live\n") if path == "/live" else Page(404, "the pages are /metrics, /pools/NAME and /live\n")


def memory_ratio(fleet: Fleet) -> float | None:
    """How full the fuller Redis is, of those that have a maxmemory and let this user ask."""
    ratios = []
    for client in {fleet.cache, fleet.queue}:
        with suppress(ResponseError):
            memory: Any = client.info("memory")
            if memory.get("maxmemory"):
                ratios.append(memory["used_memory"] / memory["maxmemory"])
    return max(ratios, default=None)


def pool_demand(fleet: Fleet, pool: str) -> dict[str, Any]:
    """`demand` is queued plus running jobs.

    It is at least 1 while the pool's target is unknown or half way to stale. A pool at zero replicas then starts a
    worker, which registers the target, so that default submits reach it. So it is while the inbox has a message for it.
    """
    target_id = pool_targets(fleet.queue).get(pool)
    if target_id is None:
        return {"target": None, "queued": 0, "running": 0, "demand": 1}
    jobs = fleet.jobs(target_id).counts()
    fading = fleet.absences().get(target_id, math.inf) > STALE_AFTER_S / 2
    demand = jobs.queued + jobs.running or int(fading or has_messages_for(fleet, pool))
    return {"target": target_id, "queued": jobs.queued, "running": jobs.running, "demand": demand}
