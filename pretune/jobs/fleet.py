"""A fleet's two stores, which are usually one Redis: the plans, and the queue with its jobs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from redis import OutOfMemoryError, RedisError, ResponseError

from pretune.cache.address import redact
from pretune.cache.connection import connect
from pretune.cache.keys import LAST_USED
from pretune.cache.migration import migrate_cache, migrate_jobs
from pretune.cache.plans import PlanStore
from pretune.cache.signing import NO_KEYS, Keyring
from pretune.cache.targets import runtime_targets
from pretune.jobs.inbox import Inbox
from pretune.jobs.store import JobStore
from pretune.schema.errors import BadInput, PretuneError
from pretune.settings import Settings

if TYPE_CHECKING:
    from celery import Celery

STALE_AFTER_S = 7 * 86400


class Fleet(ExitStack):
    """Leaving it closes its connections."""

    def __init__(self, url: str, broker_url: str | None = None, keyring: Keyring = NO_KEYS) -> None:
        super().__init__()
        self.url = url
        self.broker_url = broker_url or url
        self.cache = self.enter_context(connect(url))
        self.queue = self.cache if self.broker_url == url else self.enter_context(connect(self.broker_url))
        self.inbox = Inbox(self.queue)
        self.plans = PlanStore(self.cache, keyring)

    @cached_property
    def app(self) -> "Celery":
        from pretune.jobs.app import make_app  # Celery is slow to import, and most commands send no message

        return self.enter_context(make_app(self.broker_url))

    def jobs(self, target_id: str) -> JobStore:
        return JobStore(self.queue, target_id)

    def wake(self, target_id: str) -> bool:
        from pretune.jobs.app import wake

        return wake(self.app, target_id)

    def absences(self) -> dict[str, float]:
        """For how many seconds each known target has had no worker, by Redis's clock."""
        now = self.cache.time()[0]
        return {known.id: now - (known.last_seen or -math.inf) for known in self.plans.targets()}

    def live_targets(self) -> list[str]:
        """Those that have had a worker lately. The others get only jobs that name them."""
        return [target_id for target_id, seconds in self.absences().items() if seconds <= STALE_AFTER_S]

    def used_targets(self) -> set[str]:
        """Those that a runtime or a command has used lately. An earlier release noted no command's use, so a target
        that it left with waiting jobs, or that never had a worker, counts as used when this first sees it."""
        now = self.cache.time()[0]
        used = {target.id for target in runtime_targets(self.cache)}
        for known in self.plans.targets():
            last: Any = self.cache.zscore(LAST_USED, known.id)
            if last is None and (known.last_seen is None or self.jobs(known.id).counts().queued):
                self.plans.note_use(known.id)
                last = now
            if last is not None and now - last <= STALE_AFTER_S:
                used.add(known.id)
        return used

    def migrate(self) -> None:
        migrate_cache(self.cache)
        migrate_jobs(self.queue, (known.id for known in self.plans.targets()))

    def ping(self) -> None:
        for url, client in {self.url: self.cache, self.broker_url: self.queue}.items():
            try:
                client.ping()
            except RedisError as error:
                raise PretuneError(f"cannot reach Redis at {redact(url)}: {error}") from error


def describe_redis_error(error: RedisError) -> str:
    if isinstance(error, OutOfMemoryError):
        return "Redis is full. Raise its maxmemory, or free some with `pretune forget` or `pretune cancel`"
    return f"{'Redis refused the request' if isinstance(error, ResponseError) else 'cannot reach Redis'}: {error}"


@contextmanager
def plain_errors() -> Iterator[None]:
    """Redis's errors become ours, so that a program need not know of redis-py."""
    try:
        yield
    except RedisError as error:
        raise PretuneError(describe_redis_error(error)) from error


def open_fleet(settings: Settings, *, ping: bool = True) -> Fleet:
    if settings.url is None:
        raise BadInput(
            "this needs the fleet's Redis: set PRETUNE_URL or give --url. On one machine, use `pretune tune`"
        )
    fleet = Fleet(settings.url, settings.broker_url, Keyring.to_write(settings))
    if ping:
        fleet.ping()
        with plain_errors():
            fleet.migrate()
    return fleet
