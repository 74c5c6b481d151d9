"""A private Redis that stands in for the home: it borrows what is asked of it, and saves what is tuned."""

from collections.abc import Sequence
from pathlib import Path

import redis

from pretune.cache.home import edit_home, open_home
from pretune.cache.plans import PlanStore
from pretune.cache.signing import NO_KEYS, Keyring
from pretune.cache.writing import Change, Entry
from pretune.schema.record import Record


class HomeMirror(PlanStore):
    """Workers read the Redis itself, and find a problem's record and bans because submitting it has read them."""

    def __init__(self, home: Path, client: redis.Redis, keyring: Keyring = NO_KEYS) -> None:
        """Makes sure that the home can be written."""
        super().__init__(client, keyring)
        self._home = home
        self._saved: dict[tuple[str, str], int] = {}  # a hash of the bytes that the home has been offered, or gave
        with edit_home(home, keyring) as plans:
            for known in plans.targets():
                self.add_target(known.info)
        self.damage = plans.damage

    def read(self, target_id: str, keys: Sequence[str]) -> list[bytes | None]:
        if new := [key for key in dict.fromkeys(keys) if (target_id, key) not in self._saved]:
            self._borrow(target_id, new)
        return super().read(target_id, keys)

    def sample(self, target_id: str, most: int) -> list[Record]:
        with open_home(self._home) as plans:
            both = super().sample(target_id, most) + plans.sample(target_id, most)  # the latest are not saved yet
        return list({record.problem: record for record in reversed(both)}.values())

    def _borrow(self, target_id: str, keys: list[str]) -> None:
        changes = []
        with open_home(self._home) as plans:
            bans = plans.bans(target_id)
            for key, data in zip(keys, plans.read(target_id, keys), strict=True):
                self._saved[target_id, key] = hash(data)
                entry = Entry(data, bans.get(key, ()))
                if data or entry.bans:
                    changes.append((key, Change(Entry(None, ()), entry, plans.attachments_of(data or b""))))
        self.damage = plans.damage or self.damage
        self._swap(target_id, changes)

    def save(self) -> int:
        """Save what has changed, beside or under what other writers have saved meanwhile. Call it freely."""
        now: dict[tuple[str, str], int] = {}
        for known in self.targets():
            if keys := self.keys(known.id):
                stored = zip(keys, self.read(known.id, keys), strict=True)
                now |= {(known.id, key): hash(data) for key, data in stored}
        fresh = [name for name, fingerprint in now.items() if self._saved.get(name) != fingerprint]
        if fresh:
            with edit_home(self._home, self.keyring) as plans:
                for known in self.targets():
                    plans.add_target(known.info)
                    keys = [key for target_id, key in fresh if target_id == known.id]
                    for _, found in self.by_key(known.id, keys):
                        if isinstance(found, Record):
                            plans.add_result(self.with_attachments(found))
        self._saved |= now
        return len(fresh)
