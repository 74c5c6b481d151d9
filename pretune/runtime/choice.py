"""A plan, built and ready."""

from dataclasses import dataclass, field
from typing import Literal

from pretune.backends.interface import Executable
from pretune.schema.plan import Plan
from pretune.schema.problem import Problem


@dataclass(eq=False, slots=True)
class Choice:
    """The plan that runs a problem under a policy, and where it came from."""

    problem: Problem
    source: Literal["cache", "heuristic"]
    plan: Plan
    workspace_bytes: int
    reason: str | None  # why it is not from the cache: absent, unreachable, damaged, newer, disabled, policy or failed
    time_us: float | None  # as tuned
    _executable: Executable = field(repr=False)
    _capturable: bool | None = field(repr=False)
    failures: tuple[str, ...] = ()  # the problem's plans that had failed to build or launch, each with its error
    _has_run: bool = field(default=False, repr=False)
