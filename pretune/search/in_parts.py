"""When the fastest plan takes more memory than a runtime allows by default, try it on part of the problem at a time."""

import time
from contextlib import suppress

from pretune.ops import rewrites
from pretune.ops.moving import moved
from pretune.schema.errors import PlanError
from pretune.schema.plan import Composite, Inner
from pretune.search.screen import Screen

_COMPILING_S = 3.0


def screen_leader_in_parts(screen: Screen, limit: int) -> None:
    problem, leader = screen.arena.problem, next(iter(screen.leaders()), None)
    if leader is None or leader.executable.workspace_bytes <= limit:
        return
    for name, options in rewrites.in_parts(problem, leader.executable.workspace_bytes):
        with suppress(PlanError):
            parts = rewrites.recipe(name, options, problem).inner_problems
            screen.queue(Composite(name, options, tuple(Inner(part, moved(leader.plan, part)) for part in parts)))
    until = time.monotonic() + _COMPILING_S
    while screen.time_when_compiled(None, until):
        pass
    screen.abandon_backlog()
