"""Tune in the test's own process."""

from functools import cache

from pretune import settings
from pretune.cache.home import edit_home
from pretune.search.contract import SearchOptions
from pretune.search.measure.devices import open_profiler
from pretune.search.tuning import tune


@cache
def _profiler(device):
    profiler = open_profiler(device)
    profiler.pytorch = None
    # These tests are about results and not speed, so they may be brief and share a GPU.
    profiler.time_scale, profiler.require_quiet = 0.05, lambda: None
    return profiler


def profiler_on(device):
    profiler = _profiler(device)
    profiler.backend.activate()
    return profiler


def search(device, problem, watch=lambda step: None, **options):
    return tune(problem, profiler_on(device), SearchOptions(**options), watch)


def keep(*results):
    """Put them where a runtime with no URL finds them."""
    with edit_home(settings.load().home) as home:
        home.publish_many(results, replace=True)
