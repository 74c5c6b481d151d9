"""Moving plans between snapshots and stores. A record keeps its bytes."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from pretune.cache.reading import Miss, PlanReader, Stored
from pretune.cache.snapshot import Part, Snapshot, Written, write_snapshot
from pretune.cache.writing import Replace, Store
from pretune.schema.errors import DamagedData
from pretune.schema.target import Target


def export_snapshot(
    library: PlanReader,
    path: Path,
    target_ids: Collection[str] | None = None,
    keys: Mapping[str, Collection[str]] | None = None,
) -> tuple[Written, Counter[str]]:
    """Write a library, or only some targets and each one's `keys`.

    Also returns how many records were left out, by the reason of their Miss.
    """
    left_out: Counter[str] = Counter()
    chosen = [known for known in library.targets() if target_ids is None or known.id in target_ids]
    parts = [
        Part(each.info, _usable(library, each.id, keys[each.id] if keys else None, left_out), library.bans(each.id))
        for each in chosen
    ]
    return write_snapshot(path, parts, library), left_out


def check_snapshot(snapshot: Snapshot) -> None:
    """Raise if any of it is damaged. A right checksum does not show that the writer wrote sound records."""
    snapshot.verify()
    for known in snapshot.targets():
        if Target.parse(known.id) != known.info.target:
            raise DamagedData(f"the snapshot {snapshot.path} is damaged: a target does not match its id")
        for _, found in snapshot.by_key(known.id, snapshot.keys(known.id)):
            if isinstance(found, Miss) and found.reason in ("damaged", "absent"):
                raise DamagedData(f"in the snapshot {snapshot.path}, {found.detail or 'an index is damaged'}")


def copy_plans(source: PlanReader, store: Store, *, replace: Replace = False) -> Counter[str]:
    """Add a library's targets, bans and usable records to a store. Running it again after a failure finishes it.

    Records are counted by their Outcome, or by the reason of their Miss.
    """
    outcomes: Counter[str] = Counter()
    for known in source.targets():
        store.add_target(known.info)
        store.note_use(known.id)
        for key, plan_ids in source.bans(known.id).items():
            store.ban(known.id, key, plan_ids)
        outcomes += copy_records(source, store, known.id, None, replace=replace)
    return outcomes


def copy_records(
    source: PlanReader, store: Store, target_id: str, keys: Iterable[str] | None, *, replace: Replace = False
) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    copies = ((stored, source.attachments_of(stored.data)) for stored in _usable(source, target_id, keys, outcomes))
    outcomes.update(store.put_many(copies, replace=replace))
    return outcomes


def _usable(
    library: PlanReader, target_id: str, keys: Iterable[str] | None, left_out: Counter[str]
) -> Iterator[Stored]:
    for _, found in library.stored(target_id, library.keys(target_id) if keys is None else sorted(set(keys))):
        if isinstance(found, Miss):
            left_out[found.reason] += 1
        else:
            yield found
