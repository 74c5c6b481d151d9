"""The checks of `enable(strict=True)`, which raise where a runtime would warn and go on."""

from dataclasses import replace

from pretune.backends.devices import gpu_targets
from pretune.cache.library import describe_store, open_library
from pretune.cache.link import describe
from pretune.schema.errors import PretuneError
from pretune.settings import Settings


def require_targets(settings: Settings) -> list[str]:
    """The ids of the targets that the cache has plans for. A snapshot comes first, as it does for a runtime."""
    place = settings.snapshot or describe_store(settings)
    try:
        with open_library(replace(settings, url=None) if settings.snapshot else settings) as plans:
            known = [each.id for each in plans.targets() if each.records]
    except Exception as error:
        raise PretuneError(f"cannot read the plans in {place}: {describe(error)}") from error
    if not known:
        raise PretuneError(f"there are no plans in {place}")
    return known


def require_own_target(known: list[str], device: str) -> None:
    """For "cuda" it starts the driver, and makes no context."""
    own = ["cpu"] if device == "cpu" else [target.id for target in gpu_targets()]
    if not set(own).intersection(known):
        raise PretuneError(f"there are no plans for this process's target, {own[0]}, only for {', '.join(known[:5])}")
