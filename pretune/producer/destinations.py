"""Which targets a submit goes to."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pretune.jobs.fleet import Fleet
from pretune.jobs.pools import check_pool_name, pool_targets
from pretune.producer.options import names
from pretune.schema.errors import PretuneError
from pretune.schema.target import Target


class Destinations(NamedTuple):
    """Targets by id and by pool. With neither, every target that has had a worker lately."""

    target_ids: Sequence[str] = ()
    pools: Sequence[str] = ()
    successors_of: Target | None = None  # narrows the default to this GPU with other library versions

    @classmethod
    def named(
        cls, targets: str | Sequence[str] | None, pools: str | Sequence[str] | None, successors_of: Target | None = None
    ) -> "Destinations":
        """From names as users give them."""
        target_ids = [Target.parse(each).id for each in names("target", targets)]
        return cls(target_ids, [*map(check_pool_name, names("pool", pools))], successors_of)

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

    def remarks(self, fleet: Fleet, found: Sequence[str]) -> Iterator[str]:
        """A word on each stale target that is submitted to, or passed over."""
        live = fleet.live_targets()
        for target_id in sorted({*found, *(known.id for known in fleet.plans.targets())}.difference(live)):
            if target_id in found:
                yield f"{target_id} has had no worker in the last 7 days; its jobs will wait for one"
            elif not any(self):
                yield f"{target_id} is left out: it has had no worker in the last 7 days. Name it with --target"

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
