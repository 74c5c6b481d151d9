"""Reading plans, the same way wherever they are kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal, NamedTuple, Self, TypeVar

import msgspec

from pretune.cache.signing import NO_KEYS, Keyring
from pretune.cache.stored import holdings, open_record
from pretune.schema import wire
from pretune.schema.errors import DamagedData, NewerVersion
from pretune.schema.family import Span, families
from pretune.schema.problem import Problem, describe_problem, family_key, problem_key
from pretune.schema.ranges import FamilyRanges, RangedRecord
from pretune.schema.record import Record, Tuned
from pretune.schema.target import TargetInfo

T = TypeVar("T")

Bans = tuple[str, ...]  # the ids of one problem's banned plans, sorted


class Miss(msgspec.Struct, frozen=True):
    """Why there is no record. Only a runtime gets `unreachable`, which says nothing about the problem itself."""

    reason: Literal["absent", "damaged", "newer", "untrusted", "unreachable", "disabled"]
    detail: str = ""


ABSENT = Miss("absent")


class Stored(NamedTuple):
    record: Record
    data: bytes  # as it is stored


class KnownTarget(NamedTuple):
    info: TargetInfo
    records: int
    last_seen: float | None = None  # the Unix time of a worker's last sign of life; None if there has been none
    without_baseline: int = 0  # of the records

    @property
    def id(self) -> str:
        return self.info.target.id


def decode_record(data: bytes | None, target_id: str, key: str, keyring: Keyring = NO_KEYS) -> Record | Miss:
    if data is None:
        return ABSENT
    try:
        record = open_record(data)
    except DamagedData as error:
        return Miss("newer" if isinstance(error, NewerVersion) else "damaged", str(error))
    if record.target != target_id or problem_key(record.problem) != key:
        return Miss("damaged", "the record is damaged: it belongs to another problem or target")
    objection = keyring.objection(data)
    return Miss("untrusted", objection) if objection else record


def checked_attachment(data: bytes | None, digest: str) -> bytes | None:
    return data if data is not None and wire.attachment_digest(data) == digest else None


def batches(items: Iterable[T], size: int = 500) -> Iterator[list[T]]:
    """Pieces small enough that a command on one does not hold Redis up for other clients."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


class PlanReader(ABC):
    """Records by target and problem, with their attachments and bans. As a context manager it closes itself."""

    keyring = NO_KEYS  # a record that it objects to is a miss
    damage: str | None = None  # what reading has run into, and got around

    @abstractmethod
    def targets(self) -> list[KnownTarget]:
        """Every target that has had a worker or a record, by id."""

    @abstractmethod
    def keys(self, target_id: str) -> list[str]:
        """The sorted keys of all the target's records. It visits each, so it is not for a frequent path."""

    @abstractmethod
    def bans(self, target_id: str) -> dict[str, Bans]:
        """All the target's bans, by problem key."""

    @abstractmethod
    def read(self, target_id: str, keys: Sequence[str]) -> list[bytes | None]:
        """Records as they are stored, unchecked."""

    @abstractmethod
    def read_attachment(self, digest: str) -> bytes | None:
        """An attachment as it is stored, unchecked."""

    def note_use(self, target_id: str) -> None:  # noqa: B027 - only Redis has stale targets
        """Keep the target from being stale."""

    def close(self) -> None:  # noqa: B027 - not every library holds something
        """Let go of the file or connection."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def get_many(self, target_id: str, problems: Iterable[Problem]) -> list[Record | Miss]:
        return [found for _, found in self.by_key(target_id, map(problem_key, problems))]

    def answers(self, target_id: str, problems: Sequence[Problem]) -> list[Record | Miss]:
        """As a runtime finds them: a problem's own record, or else its range's. A span needs all its sizes tuned."""
        found = self.get_many(target_id, problems)
        missed = (problem for problem, stored in zip(problems, found, strict=True) if isinstance(stored, Miss))
        keys = list(dict.fromkeys(map(family_key, {family for problem in missed for family in families(problem)})))
        known = (FamilyRanges(stored) for _, stored in self.by_key(target_id, keys) if isinstance(stored, Record))
        ranges = {each.family: each for each in known}

        def answer(problem: Problem, stored: Record | Miss) -> Record | Miss:
            if isinstance(stored, Miss):
                offers = (ranges[each].record_for(problem) for each in families(problem) if each in ranges)
                return next(filter(None, offers if ranges else ()), stored)
            if isinstance(problem, Span) and (gaps := FamilyRanges(stored).gaps(problem.box)):
                first = describe_problem(problem.family.over(gaps[0]))
                left = f"{sum(gap.volume for gap in gaps):,} of its {problem.box.volume:,} sizes"
                return Miss("absent", f"{left} are not tuned, such as {first}")
            return stored

        return list(map(answer, problems, found))

    def keys_of(self, target_id: str, problems: Sequence[Problem]) -> list[str]:
        """Those of the records that serve the problems. One that nothing serves has its own."""
        answers = zip(problems, self.answers(target_id, problems), strict=True)
        held = (found.family.problem if isinstance(found, RangedRecord) else problem for problem, found in answers)
        return list(dict.fromkeys(map(problem_key, held)))

    def by_key(self, target_id: str, keys: Iterable[str]) -> Iterator[tuple[str, Record | Miss]]:
        for key, found in self.stored(target_id, keys):
            yield key, found if isinstance(found, Miss) else found.record

    def stored(self, target_id: str, keys: Iterable[str]) -> Iterator[tuple[str, Stored | Miss]]:
        """With their bytes, since a copy must not lose a signature or a later release's fields."""
        for batch in batches(keys):
            for key, data in zip(batch, self.read(target_id, batch), strict=True):
                found = decode_record(data, target_id, key, self.keyring)
                yield key, found if isinstance(found, Miss) else Stored(found, data or b"")

    def attachments_of(self, data: bytes) -> dict[str, bytes | None]:
        """All that a stored record names."""
        return {digest: self.attachment(digest) for digest in holdings(data).attachments}

    def records(self, target_id: str) -> Iterator[Record]:
        """All the target's readable records, in the order of their keys."""
        return (found for _, found in self.by_key(target_id, self.keys(target_id)) if isinstance(found, Record))

    def sample(self, target_id: str, most: int) -> list[Record]:
        """Some of the target's records, chosen by no trait of theirs."""
        found = self.by_key(target_id, self._some_keys(target_id, most))
        return [record for _, record in found if isinstance(record, Record)]

    def _some_keys(self, target_id: str, most: int) -> list[str]:
        return self.keys(target_id)[:most]

    def attachment(self, digest: str) -> bytes | None:
        """None if it is missing or damaged: the plan is then built from its own fields."""
        return checked_attachment(self.read_attachment(digest), digest)

    def with_attachments(self, record: Record) -> Tuned:
        digests = record.attachments
        return Tuned(record, {digest: data for digest in sorted(digests) if (data := self.attachment(digest))})
