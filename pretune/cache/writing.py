"""The rules for changing plans, the same wherever they are kept.

Every change reads a problem's record and bans, decides, and writes only if both are still as they were read. So a ban
that races a publish always has the last word.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from pretune.cache.reading import ABSENT, Bans, Miss, PlanReader, Stored, batches, checked_attachment, decode_record
from pretune.cache.signing import Keyring, is_signed
from pretune.cache.stored import LaterRecord, pack_record, without_plans
from pretune.schema import wire
from pretune.schema.errors import DamagedData, PretuneError
from pretune.schema.merging import merge_ranges
from pretune.schema.problem import Problem, problem_key
from pretune.schema.ranges import covered_sizes
from pretune.schema.record import EFFORTS, Record, Tuned
from pretune.schema.target import Target, TargetInfo

T = TypeVar("T")

Outcome = Literal["stored", "kept", "banned"]  # kept: a record was there already; banned: every plan is
Replace = bool | Literal["worse", "no better"]  # which of the records that are there already give way
Attachments = Mapping[str, bytes | None]  # by digest; None for one that is not being written


class Entry(NamedTuple):
    """What is stored for one problem on one target."""

    data: bytes | None
    bans: Bans


class Change(NamedTuple):
    before: Entry
    after: Entry
    attachments: Attachments
    tuned: Problem | None = None  # no longer a miss


class Store(PlanReader):
    @abstractmethod
    def add_target(self, info: TargetInfo) -> None:
        """Make a target known. What is known of it already stays, unless that is only its name."""

    @abstractmethod
    def _entries(self, target_id: str, keys: Sequence[str]) -> list[Entry]: ...

    @abstractmethod
    def _swap(self, target_id: str, changes: Sequence[tuple[str, Change]]) -> list[bool]:
        """Make each change, atomically, if its key's entry is still `before`."""

    @abstractmethod
    def _drop_target(self, target_id: str) -> None: ...

    def publish(self, tuned: Tuned, *, replace: Replace = False) -> Outcome:
        """Store a record, less its banned plans, and signed if the keyring can sign.

        One that is there gives way if it is damaged or untrusted, or as `replace` says. A later release's never does.
        """
        [outcome] = self.publish_many([tuned], replace=replace)
        return outcome

    def publish_many(self, results: Iterable[Tuned], *, replace: Replace = False) -> Counter[Outcome]:
        return self.put_many(((self._seal(tuned.record), tuned.attachments) for tuned in results), replace=replace)

    def add_result(self, tuned: Tuned) -> Outcome:
        """Store what a search found, unless the record that is there is better. A family's ranges join those that it
        has at this moment. A signed record never gives way to an unsigned one."""
        if not tuned.record.ranges:
            return self.publish(tuned, replace="no better")

        def extend(entry: Entry, found: Record | Miss) -> tuple[Outcome, Change | None]:
            result = tuned
            if isinstance(found, Record) and entry.data:
                if self.keyring.would_unsign(entry.data):
                    return "kept", None
                if self.keyring.vouches(entry.data):
                    result = merge_ranges(tuned, self.with_attachments(found))
            return _put(self._seal(result.record), result.attachments, True, self.keyring, entry, found)

        self.add_target(TargetInfo(Target.parse(tuned.record.target)))
        [outcome] = self._edit(tuned.record.target, [(problem_key(tuned.record.problem), extend)])
        return outcome

    def restore(self, target_id: str, records: Iterable[tuple[str, bytes]], attachments: PlanReader) -> list[str]:
        """Store bytes under their keys, readable or not, less banned plans. Returns the keys that were taken."""

        def put(key: str, data: bytes | None, entry: Entry, _: Record | Miss) -> tuple[str | None, Change | None]:
            if entry.data is not None:
                return key, None
            with suppress(DamagedData):
                data = without_plans(data, entry.bans) if data and entry.bans else data
            return None, Change(entry, Entry(data, entry.bans), attachments.attachments_of(data or b""))

        edits = ([(key, partial(put, key, data)) for key, data in batch] for batch in batches(records))
        return [key for batch in edits for key in self._edit(target_id, batch) if key]

    def _seal(self, record: Record) -> Stored:
        data = pack_record(record)
        readable = decode_record(data, record.target, problem_key(record.problem))
        if isinstance(readable, Miss):
            raise PretuneError(f"this record could not be read back, so it is not stored: {readable.detail}")
        return Stored(record, self.keyring.sign(data))

    def put_many(self, copies: Iterable[tuple[Stored, Attachments]], *, replace: Replace = False) -> Counter[Outcome]:
        """The same for records that are stored elsewhere, which keep their bytes and are not signed."""
        outcomes: Counter[Outcome] = Counter()
        for batch in batches(copies, 100):
            for target_id in {new.record.target for new, _ in batch}:
                self.add_target(TargetInfo(Target.parse(target_id)))
                edits = [
                    (problem_key(new.record.problem), partial(_put, new, attachments, replace, self.keyring))
                    for new, attachments in batch
                    if new.record.target == target_id
                ]
                outcomes.update(self._edit(target_id, edits))
        return outcomes

    def sign(self, target_id: str, key: str, checked: bytes) -> bool:
        """Sign a record, unless it is no longer the one that was checked."""
        [signed] = self._edit(target_id, [(key, partial(_rewrite, checked, self.keyring.sign(checked)))])
        return signed

    def barred(self, target_id: str, problem: Problem) -> dict[str, str]:
        """The problem's banned plans, in the form of `SearchOptions.barred`."""
        [entry] = self._entries(target_id, [problem_key(problem)])
        return dict.fromkeys(entry.bans, "banned")

    def ban(self, target_id: str, key: str, plan_ids: Iterable[str]) -> Record | Miss:
        """Bar plans for good and take them out of the record, which goes with its last plan. Returns what is left."""
        self.add_target(TargetInfo(Target.parse(target_id)))
        [left] = self._edit(target_id, [(key, partial(_ban, target_id, key, frozenset(plan_ids)))])
        return left

    def forget(self, target_id: str, keys: Iterable[str], only: Callable[[Record | Miss], bool] | None = None) -> int:
        """Remove records, unreadable ones too, and say how many there were. Bans stay."""
        edit = partial(_forget, only)
        return sum(sum(self._edit(target_id, [(key, edit) for key in batch])) for batch in batches(keys))

    def forget_target(self, target_id: str) -> int:
        """Remove a target with its records and misses. Its bans stay, in case it comes back."""
        removed = self.forget(target_id, self.keys(target_id))
        self._drop_target(target_id)
        return removed

    def _edit(
        self, target_id: str, edits: Sequence[tuple[str, Callable[[Entry, Record | Miss], tuple[T, Change | None]]]]
    ) -> list[T]:
        """Run each edit until it is not overtaken by another writer. The results come in no order."""
        results: list[T] = []
        while edits:
            attempts = []
            for (key, edit), entry in zip(edits, self._entries(target_id, [key for key, _ in edits]), strict=True):
                result, change = edit(entry, decode_record(entry.data, target_id, key))
                if change is None:
                    results.append(result)
                else:
                    attempts.append((key, edit, result, change))
            made = self._swap(target_id, [(key, change) for key, _, _, change in attempts])
            results += [result for (_, _, result, _), done in zip(attempts, made, strict=True) if done]
            edits = [(key, edit) for (key, edit, _, _), done in zip(attempts, made, strict=True) if not done]
        return results


def _put(
    new: Stored, given: Attachments, replace: Replace, keyring: Keyring, entry: Entry, found: Record | Miss
) -> tuple[Outcome, Change | None]:
    if isinstance(found, LaterRecord) or (isinstance(found, Miss) and found.reason == "newer"):
        return "kept", None
    if isinstance(found, Record) and not _gives_way(Stored(found, entry.data or b""), new, replace, keyring):
        return "kept", None
    data = without_plans(new.data, entry.bans) if entry.bans else new.data
    if data is None:
        return "banned", None
    attachments = {
        digest: checked_attachment(code, digest)
        for digest, code in given.items()
        if code and len(code) <= wire.MAX_ATTACHMENT_BYTES
    }
    return "stored", Change(entry, Entry(data, entry.bans), attachments, new.record.problem)


def _gives_way(old: Stored, new: Stored, replace: Replace, keyring: Keyring) -> bool:
    def worth(stored: Stored) -> tuple[bool, bool, int, int, tuple[int, ...], bool]:
        record, trusted = stored.record, keyring.objection(stored.data) is None
        baseline = (1, *record.baseline.pytorch_release) if record.baseline else ()
        checked = not any(ranked.is_unchecked for ranked in record.plans)
        effort = EFFORTS.index(record.evidence.effort)
        return trusted, is_signed(stored.data), covered_sizes(record), effort, baseline, checked

    if isinstance(replace, bool):
        return replace or worth(old)[0] < worth(new)[0]
    return worth(old) < worth(new) if replace == "worse" else worth(old) <= worth(new)


def _ban(
    target_id: str, key: str, plan_ids: frozenset[str], entry: Entry, found: Record | Miss
) -> tuple[Record | Miss, Change | None]:
    bans = tuple(sorted(plan_ids.union(entry.bans)))
    data = entry.data
    if data is not None and isinstance(found, Miss) and found.reason == "damaged":
        data = None
    elif data is not None:
        with suppress(DamagedData):  # a later envelope, out of which only its own release can take the plan
            data = without_plans(data, bans)
    after = Entry(data, bans)
    return decode_record(data, target_id, key), None if after == entry else Change(entry, after, {})


def _rewrite(old: bytes, new: bytes, entry: Entry, found: Record | Miss) -> tuple[bool, Change | None]:
    return (True, Change(entry, entry._replace(data=new), {})) if entry.data == old else (False, None)


def _forget(
    only: Callable[[Record | Miss], bool] | None, entry: Entry, found: Record | Miss
) -> tuple[bool, Change | None]:
    if found == ABSENT or (only and not only(found)):
        return False, None
    return True, Change(entry, entry._replace(data=None), {})
