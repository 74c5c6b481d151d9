"""The Celery app, and the one message that it carries."""

import logging

from celery import Celery
from kombu.exceptions import KombuError
from redis import RedisError

from pretune.cache.connection import broker_settings
from pretune.cache.keys import CELERY
from pretune.jobs.job import Wake, queue_name
from pretune.schema.wire import pack

TASK = "pretune.tune"
TIMEOUT_S = 5

log = logging.getLogger(__name__)


def make_app(url: str) -> Celery:
    settings = broker_settings(url)
    transport = {
        "global_keyprefix": CELERY,
        "ack_emulation": False,  # a job's lease brings it back, so a message need not come back
        "priority_steps": [0],
        "socket_timeout": TIMEOUT_S,
        "socket_connect_timeout": TIMEOUT_S,
        "max_retries": 0,
    }
    app = Celery("pretune", set_as_current=False, fixups=[])
    app.conf.update(
        settings,
        broker_transport_options=transport | settings.get("broker_transport_options", {}),
        # These two outrank CELERY_BROKER_URL, which may belong to another program.
        broker_read_url=settings["broker_url"],
        broker_write_url=settings["broker_url"],
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,
        task_serializer="msgpack",
        accept_content=["msgpack"],
        task_ignore_result=True,
        task_publish_retry=False,
        worker_enable_remote_control=False,
        worker_prefetch_multiplier=0,  # the task runs in the loop that fetches, so nothing is ever fetched ahead
        worker_enable_prefetch_count_reduction=False,
        worker_cancel_long_running_tasks_on_connection_loss=True,
    )
    return app


def wake(app: Celery, target_id: str) -> bool:
    """Wake one of the target's workers, which wakes the next. If this fails, idle workers soon wake themselves."""
    try:
        app.send_task(TASK, (pack(Wake(target_id)),), queue=queue_name(target_id), ignore_result=True)
    except (KombuError, RedisError, OSError) as error:
        log.info("could not wake a worker: %s", error)
        return False
    return True
