"""Where a command finds its plans: Redis if there is a URL, else PRETUNE_SNAPSHOT, else PRETUNE_HOME."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from pretune.cache.address import redact
from pretune.cache.home import edit_home, open_home
from pretune.cache.reading import KnownTarget, Miss, PlanReader
from pretune.cache.signing import Keyring
from pretune.cache.snapshot import Snapshot
from pretune.cache.writing import Store
from pretune.settings import Settings

__all__ = ["KnownTarget", "Miss", "PlanReader", "Store", "describe_store", "open_library", "open_store"]

P = TypeVar("P", bound=PlanReader)


def open_library(settings: Settings) -> AbstractContextManager[PlanReader]:
    """The plans to read. With trusted keys, it has the records that a runtime would accept."""
    keyring = Keyring.to_read(settings)
    if settings.url:
        return _redis_store(settings.url, keyring)
    if settings.snapshot:
        snapshot = Snapshot(settings.snapshot)
        snapshot.keyring = keyring
        snapshot.verify()
        return snapshot
    return _naming_damage(open_home(settings.home, keyring))


def open_store(settings: Settings) -> AbstractContextManager[Store]:
    """The plans to change, which are never a snapshot's."""
    keyring = Keyring.to_write(settings)
    return _redis_store(settings.url, keyring) if settings.url else _naming_damage(edit_home(settings.home, keyring))


def describe_store(settings: Settings) -> str:
    return redact(settings.url) if settings.url else str(settings.home)


@contextmanager
def _naming_damage(opened: AbstractContextManager[P]) -> Iterator[P]:
    with opened as plans:
        yield plans
    if plans.damage:
        print(f"pretune: {plans.damage}", file=sys.stderr)


def _redis_store(url: str, keyring: Keyring) -> Store:
    # Importing redis takes longer than all else that a command does with a file.
    from pretune.cache.connection import connect
    from pretune.cache.migration import migrate_cache
    from pretune.cache.plans import PlanStore

    migrate_cache(client := connect(url))
    return PlanStore(client, keyring)
