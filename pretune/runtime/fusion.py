"""`pretune.can_fuse`: the fusion rules, with the winner that the configured cache knows of."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from pretune import settings
from pretune.runtime.source import PlanSource
from pretune.schema import fusion
from pretune.schema.problem import Problem
from pretune.schema.record import Record
from pretune.schema.target import Target


def can_fuse(problem: Problem | Mapping[str, Any], target: Target | str, *, url: str | None = None) -> fusion.Fusion:
    """Which routes admit the pattern and why not, and which won if it was tuned. Needs no GPU, and notes no miss."""
    problem, target = fusion.resolve(problem, target)
    with closing(PlanSource(settings.load(url), target)) as source:
        [found] = source.fetch([problem])
    return fusion.can_fuse(problem, target, found if isinstance(found, Record) else None)
