"""The Celery worker: one task at a time, in this process, and proof against whatever is on its queue."""

import logging
from collections.abc import Callable
from typing import Any

from celery import Celery
from celery.app.trace import setup_worker_optimizations
from celery.worker.consumer import Consumer
from celery.worker.loops import synloop

from pretune.jobs.app import TASK
from pretune.jobs.job import Wake, queue_name
from pretune.schema.errors import DamagedData
from pretune.schema.wire import unpack

MAX_MESSAGE_BYTES = 4096

log = logging.getLogger(__name__)


def check_message(message: Any) -> None:
    """Raise unless this is a wake-up that we can read. Celery trusts a message's shape, and obeys its callbacks."""
    if len(message.body) > MAX_MESSAGE_BYTES:
        raise DamagedData(f"it has {len(message.body)} bytes; the limit is {MAX_MESSAGE_BYTES}")
    match message.headers, message.decode():
        case {"task": task, **headers}, [[bytes(packed)], dict(keywords), dict(extras)] if task == TASK:
            # A task with an `eta` would run on the timer's thread, beside another job.
            if not (keywords or any(extras.values()) or headers.get("eta")):
                unpack(packed, Wake, "message")
                return
    raise DamagedData(f"it is not a plain call of {TASK}")


def _log_dropped(error: Exception) -> None:
    log.warning("dropped a message: %s: %.300s", type(error).__name__, error)


class GuardedConsumer(Consumer):  # type: ignore[misc]
    def create_task_handler(self) -> Callable[[Any], None]:
        handle = super().create_task_handler()

        def on_message(message: Any) -> None:
            try:
                check_message(message)
                handle(message)
            except Exception as error:
                _log_dropped(error)
                if not message.acknowledged:
                    message.ack()

        return on_message

    def loop(self, *arguments: Any) -> None:
        while True:
            try:
                synloop(*arguments)
                return
            except self.connection_errors + self.channel_errors:
                raise  # Celery reconnects
            except Exception as error:  # kombu could not open the envelope
                _log_dropped(error)


def consume(app: Celery, target_id: str, name: str, run_next_job: Callable[[], None]) -> None:
    """Serve the target's queue until the process ends."""

    def tune(message: bytes) -> None:
        run_next_job()

    app.task(name=TASK, shared=False)(tune)
    setup_worker_optimizations(app, name)  # also makes the task's tracer accept what the app does: msgpack
    controller = app.WorkController(
        hostname=f"pretune@{name}",
        queues=[queue_name(target_id)],
        pool_cls="solo",
        concurrency=1,
        consumer_cls=GuardedConsumer,
        use_eventloop=False,
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,
    )
    controller.start()
