"""Where a command finds its plans: Redis if there is a URL, else PRETUNE_SNAPSHOT, else PRETUNE_HOME."""

from contextlib import AbstractContextManager

from pretune.cache.address import redact
from pretune.cache.home import edit_home, open_home
from pretune.cache.reading import KnownTarget, Miss, PlanReader
from pretune.cache.snapshot import Snapshot
from pretune.cache.writing import Store
from pretune.settings import Settings

__all__ = ["KnownTarget", "Miss", "PlanReader", "Store", "describe_store", "open_library", "open_store"]


def open_library(settings: Settings) -> PlanReader:
    """The plans to read. Use it in a `with` block."""
    if settings.url:
        return _redis_store(settings.url)
    if settings.snapshot:
        snapshot = Snapshot(settings.snapshot)
        snapshot.verify()
        return snapshot
    return open_home(settings.home)


def open_store(settings: Settings) -> AbstractContextManager[Store]:
    """The plans to change, which are never a snapshot's."""
    return _redis_store(settings.url) if settings.url else edit_home(settings.home)


def describe_store(settings: Settings) -> str:
    return redact(settings.url) if settings.url else str(settings.home)


def _redis_store(url: str) -> Store:
    # Importing redis takes longer than all else that a command does with a file.
    from pretune.cache.connection import connect
    from pretune.cache.plans import PlanStore

    return PlanStore(connect(url))
