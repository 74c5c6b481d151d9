"""Which targets a submit goes to."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from pretune.jobs.fleet import Fleet
from pretune.jobs.pools import pool_targets
from pretune.schema.errors import PretuneError
from pretune.schema.target import Target


class Destinations(NamedTuple):
    """Targets by id and by pool. With neither, every target that has had a worker lately."""

    target_ids: Sequence[str] = ()
    pools: Sequence[str] = ()
    successors_of: Target | None = None  # narrows the default to this GPU with other library versions

    def find(self, fleet: Fleet) -> tuple[list[str], str | None]:
        """The targets as things stand, and what is still missing, if anything is."""
        if self.target_ids or self.pools:
            registered = pool_targets(fleet.queue)
            found = [*self.target_ids, *(registered[pool] for pool in self.pools if pool in registered)]
            absent = [pool for pool in self.pools if pool not in registered]
            return list(dict.fromkeys(found)), f"the pool {absent[0]} has no target yet" if absent else None
        live = [Target.parse(target_id) for target_id in fleet.live_targets()]
        if old := self.successors_of:
            found = [target.id for target in live if target.model == old.model and target != old]
            return found, None if found else f"no target with the GPU of {old.id} and other versions has a worker"
        return [target.id for target in live], None if live else "no target has had a worker in the last 7 days"

    def wait_for(self, fleet: Fleet, timeout_s: float) -> list[str]:
        deadline = time.monotonic() + timeout_s
        while True:
            found, missing = self.find(fleet)
            if missing is None:
                return found
            if time.monotonic() >= deadline:
                raise PretuneError(
                    f"{missing}: start `pretune worker`, run `pretune target --register`, or name one with --target"
                )
            time.sleep(0.25)
