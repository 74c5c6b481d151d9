"""Moving plans between snapshots and stores."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from pretune.cache.reading import Miss, PlanReader
from pretune.cache.snapshot import Part, Snapshot, Written, write_snapshot
from pretune.cache.writing import Outcome, Store
from pretune.schema.errors import DamagedData, NewerVersion
from pretune.schema.record import Record
from pretune.schema.target import Target


def export_snapshot(
    library: PlanReader, path: Path, target_ids: Collection[str] | None = None, keys: Collection[str] | None = None
) -> tuple[Written, Counter[str]]:
    """Write some or all of a library. Also returns how many records were left out, by the reason of their Miss."""
    left_out: Counter[str] = Counter()

    def records(target_id: str) -> Iterator[Record]:
        for _, found in library.by_key(target_id, library.keys(target_id) if keys is None else sorted(set(keys))):
            if isinstance(found, Miss):
                left_out[found.reason] += 1
            else:
                yield found

    chosen = [known for known in library.targets() if target_ids is None or known.id in target_ids]
    parts = [Part(known.info, records(known.id), library.bans(known.id)) for known in chosen]
    return write_snapshot(path, parts, library), left_out


def check_snapshot(snapshot: Snapshot) -> None:
    """Raise unless all of it can be imported. A right checksum does not show that the writer wrote sound records."""
    snapshot.verify()
    for known in snapshot.targets():
        if Target.parse(known.id) != known.info.target:
            raise DamagedData(f"the snapshot {snapshot.path} is damaged: a target does not match its id")
        for _, found in snapshot.by_key(known.id, snapshot.keys(known.id)):
            if isinstance(found, Miss):
                error = NewerVersion if found.reason == "newer" else DamagedData
                raise error(f"in the snapshot {snapshot.path}, {found.detail or 'an index is damaged'}")


def copy_plans(source: PlanReader, store: Store, *, replace: bool = False) -> Counter[Outcome]:
    """Add a library's targets, bans and readable records to a store. Running it again after a failure finishes it."""
    outcomes: Counter[Outcome] = Counter()
    for known in source.targets():
        store.add_target(known.info)
        for key, plan_ids in source.bans(known.id).items():
            store.ban(known.id, key, plan_ids)
        outcomes += store.publish_many(map(source.with_attachments, source.records(known.id)), replace=replace)
    return outcomes
