"""Tune in the test's own process."""

from functools import cache

from pretune import settings
from pretune.cache.home import edit_home
from pretune.worker.contract import SearchOptions
from pretune.worker.rig import open_rig
from pretune.worker.search import tune


@cache
def _rig(device):
    rig = open_rig(device)
    # These tests are about results and not speed, so they may be brief and share a GPU.
    rig.time_scale, rig.require_quiet = 0.05, lambda: None
    return rig


def rig_on(device):
    rig = _rig(device)
    rig.backend.activate()
    return rig


def search(device, problem, watch=lambda step: None, **options):
    return tune(problem, rig_on(device), SearchOptions(**options), watch)


def keep(*results):
    """Put them where a runtime with no URL finds them."""
    with edit_home(settings.load().home) as home:
        home.publish_many(results, replace=True)
