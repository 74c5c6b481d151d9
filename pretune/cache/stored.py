"""A record as the bytes that are stored. What is done to those here keeps all that a later release has put in them."""

import hashlib
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, msgpack

from pretune.schema import wire
from pretune.schema.errors import DamagedData, NewerVersion
from pretune.schema.plan import KernelPlan, Plan
from pretune.schema.problem import Problem, problem_key
from pretune.schema.record import Record

_NIL = Raw(msgpack.encode(None))
_UNKNOWN_PLAN = Raw(msgpack.encode(KernelPlan("a later release's")))
_DIGEST = re.compile(rb"\xd9\x20([0-9a-f]{32})")  # as msgpack spells it


class LaterRecord(Record, frozen=True):
    """A later release's record, less the plans that this one does not know. It serves, and is never replaced."""


class Pieces(NamedTuple):
    """A record's fields and its entries of `plans`, each still in msgpack."""

    fields: dict[str, Raw]
    plans: list[Raw]

    @classmethod
    def of(cls, data: bytes) -> "Pieces":
        fields = wire.unpack(data, dict[str, Raw], "record")
        return cls(fields, wire.decode(fields.pop("plans", _NIL), list[Raw], "record"))

    def pack(self) -> bytes:
        return wire.pack(self.fields | {"plans": self.plans})


class _Entry(msgspec.Struct):
    plan: Raw
    attachment: str | None = None


class _Outline(msgspec.Struct):
    plans: list[_Entry]
    baseline: dict[str, Raw] | None = None
    attachment: str | None = None


class _Known(msgspec.Struct):
    target: str
    problem: Problem


class _Unknown(msgspec.Struct):
    target: str
    problem: dict[str, Any]


class Holdings(NamedTuple):
    """What a store keeps count of."""

    attachments: list[str]
    has_baseline: bool


def pack_record(record: Record) -> bytes:
    absent = {name for name in ("baseline", "ranges", "attachment", "calls") if not getattr(record, name)}
    return wire.pack({name: value for name, value in msgspec.structs.asdict(record).items() if name not in absent})


def open_record(data: bytes) -> Record:
    """Raises NewerVersion if no plan of it is of use to this release, or DamagedData."""
    try:
        return wire.unpack(data, Record, "record")
    except NewerVersion:
        fields, plans = Pieces.of(data)
        known = [entry for entry in plans if _is_known(wire.decode(entry, _Entry, "record").plan)]
        if not known:
            raise
    if not _is_known(fields.get("heuristic", _NIL)):
        fields["heuristic"] = _UNKNOWN_PLAN
    return wire.unpack(Pieces(fields, known).pack(), LaterRecord, "record")


def _is_known(plan: Raw) -> bool:
    try:
        wire.decode(plan, Plan, "record")  # type: ignore[arg-type]
    except NewerVersion:
        return False
    return True


def without_plans(data: bytes, plan_ids: Collection[str]) -> bytes | None:
    """None if no plan is left. Raises DamagedData, or NewerVersion, if the plans cannot be told apart."""
    fields, plans = Pieces.of(data)
    ids = (hashlib.sha256(wire.decode(entry, _Entry, "record").plan).hexdigest()[:12] for entry in plans)
    left = [entry for entry, plan_id in zip(plans, ids, strict=True) if plan_id not in plan_ids]
    if len(left) == len(plans):
        return data
    return Pieces(fields, left).pack() if left else None


def holdings(data: bytes) -> Holdings:
    try:
        outline = wire.unpack(data, _Outline, "record")
    except DamagedData:  # whatever looks like a digest, so that a later format keeps its code
        return Holdings(sorted({digest.decode() for digest in _DIGEST.findall(data)}), False)
    digests = {outline.attachment, *(entry.attachment for entry in outline.plans)}
    return Holdings(sorted(filter(None, digests)), bool(outline.baseline))


def key_of(data: bytes, target_id: str) -> str | None:
    """The key that these bytes belong under, if they are a whole record of the target, of whatever op."""
    with suppress(DamagedData):
        with suppress(NewerVersion):
            known = wire.unpack(data, _Known, "record")
            return problem_key(known.problem) if known.target == target_id else None
        other = wire.unpack(data, _Unknown, "record")
        if other.target == target_id:
            named = other.problem
            if named.get("op") == "family":
                named = {name: value for name, value in named.items() if name not in ("low", "high")}
            return hashlib.sha256(msgpack.encode(named, order="sorted")).hexdigest()[:32]
    return None


def is_later_envelope(data: bytes) -> bool:
    try:
        wire.unpack(data, Raw, "record")
    except DamagedData as error:
        return isinstance(error, NewerVersion)
    return False
