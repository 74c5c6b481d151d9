"""The rules for changing plans, the same wherever they are kept.

Every change reads a problem's record and bans, decides, and writes only if both are still as they were read. So a ban
that races a publish always has the last word.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from msgspec.structs import replace as changed

from pretune.cache.reading import Bans, Miss, PlanReader, attachments_of, batches, checked_attachment, decode_record
from pretune.schema import wire
from pretune.schema.errors import PretuneError
from pretune.schema.plan import plan_id
from pretune.schema.problem import Problem, problem_key
from pretune.schema.record import Record, Tuned
from pretune.schema.target import Target, TargetInfo

T = TypeVar("T")

Outcome = Literal["stored", "kept", "banned"]  # kept: a record was there already; banned: every plan is


class Entry(NamedTuple):
    """What is stored for one problem on one target."""

    data: bytes | None
    bans: Bans


class Change(NamedTuple):
    before: Entry
    after: Entry
    attachments: Mapping[str, bytes | None]  # all that the new record names; None for one that is not being written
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

    def publish(self, tuned: Tuned, *, replace: bool = False) -> Outcome:
        """Store a record, less its banned plans. One that is there gives way only if it is damaged, or to `replace`."""
        [outcome] = self.publish_many([tuned], replace=replace)
        return outcome

    def publish_many(self, results: Iterable[Tuned], *, replace: bool = False) -> Counter[Outcome]:
        outcomes: Counter[Outcome] = Counter()
        for batch in batches(results, 100):
            for target_id in {tuned.record.target for tuned in batch}:
                self.add_target(TargetInfo(Target.parse(target_id)))
                edits = [
                    (problem_key(tuned.record.problem), partial(_publish, tuned, replace))
                    for tuned in batch
                    if tuned.record.target == target_id
                ]
                outcomes.update(self._edit(target_id, edits))
        return outcomes

    def barred(self, target_id: str, problem: Problem) -> dict[str, str]:
        """The problem's banned plans, in the form of `SearchOptions.barred`."""
        [entry] = self._entries(target_id, [problem_key(problem)])
        return dict.fromkeys(entry.bans, "banned")

    def ban(self, target_id: str, key: str, plan_ids: Iterable[str]) -> Record | Miss:
        """Bar plans for good and take them out of the record, which goes with its last plan. Returns what is left."""
        self.add_target(TargetInfo(Target.parse(target_id)))
        [left] = self._edit(target_id, [(key, partial(_ban, frozenset(plan_ids)))])
        return left

    def forget(self, target_id: str, keys: Iterable[str]) -> int:
        """Remove records, damaged ones too, and say how many there were. Bans stay."""
        return sum(sum(self._edit(target_id, [(key, _forget) for key in batch])) for batch in batches(keys))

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


def _without(record: Record, bans: Bans) -> Record | None:
    plans = tuple(ranked for ranked in record.plans if plan_id(ranked.plan) not in bans) if bans else record.plans
    return changed(record, plans=plans) if plans else None


def _publish(tuned: Tuned, replace: bool, entry: Entry, stored: Record | Miss) -> tuple[Outcome, Change | None]:
    if not replace and (isinstance(stored, Record) or stored.reason == "newer"):
        return "kept", None
    record = _without(tuned.record, entry.bans)
    if record is None:
        return "banned", None
    data = wire.pack(record)
    readable = decode_record(data, record.target, problem_key(record.problem))
    if isinstance(readable, Miss):
        raise PretuneError(f"this record could not be read back, so it is not stored: {readable.detail}")
    given = {digest: data for digest, data in tuned.attachments.items() if len(data) <= wire.MAX_ATTACHMENT_BYTES}
    attachments = {digest: checked_attachment(given.get(digest), digest) for digest in attachments_of(record)}
    return "stored", Change(entry, Entry(data, entry.bans), attachments, record.problem)


def _ban(plan_ids: frozenset[str], entry: Entry, stored: Record | Miss) -> tuple[Record | Miss, Change | None]:
    if plan_ids.issubset(entry.bans):
        return stored, None
    bans = tuple(sorted(plan_ids.union(entry.bans)))
    # A record that cannot be read goes too: it may hold the plan, and a later release may read it.
    left = _without(stored, bans) if isinstance(stored, Record) else None
    if left is None:
        return Miss("absent"), Change(entry, Entry(None, bans), {})
    return left, Change(entry, Entry(wire.pack(left), bans), dict.fromkeys(attachments_of(left)))


def _forget(entry: Entry, stored: Record | Miss) -> tuple[bool, Change | None]:
    return (False, None) if entry.data is None else (True, Change(entry, Entry(None, entry.bans), {}))
