"""One record from two of a family's."""

from collections.abc import Iterable
from contextlib import suppress
from typing import cast

from msgspec.structs import replace

from pretune.schema import wire
from pretune.schema.box import Box
from pretune.schema.errors import DamagedData, ProblemError
from pretune.schema.family import Span
from pretune.schema.ranges import FamilyRanges
from pretune.schema.record import EFFORTS, Range, Ranked, Tuned


def merge_ranges(later: Tuned, earlier: Tuned) -> Tuned:
    """It holds the sizes of both. Where they overlap the later ranges come first, unless the earlier record has all of
    a range's sizes from a higher effort."""
    new, old = FamilyRanges(later.record), FamilyRanges(earlier.record)
    offered = [(new, held) for held in later.record.ranges if not _is_outdone(held, old)]
    ranges: list[Range] = []
    plans: dict[str, Ranked] = {}
    for side, held in offered + [(old, held) for held in earlier.record.ranges]:
        if held.box.without(each.box for each in ranges if max(each.multiples) == 1):
            ranges.append(held)
            plans |= {name: _weaker(plans.get(name, each), each) for name, each in side.plans(held).items()}
    problem = span_around(ranges, cast(Span, later.record.problem))
    evidence = replace(later.record.evidence, effort=min((held.effort for held in ranges), key=EFFORTS.index))
    record = replace(later.record, problem=problem, plans=(*plans.values(),), ranges=(*ranges,), evidence=evidence)
    return with_code(Tuned(record), code_of(earlier) | code_of(later))


def span_around(ranges: Iterable[Range], part: Span) -> Span:
    """The least span that holds them all, or else `part` of them: its corner may pass the limits of size."""
    with suppress(ProblemError):
        return part.family.over(Box.around(corner for held in ranges for corner in held.box))
    return part


def with_code(tuned: Tuned, code: dict[str, bytes]) -> Tuned:
    """A family's record with this machine code as its attachment, unless that is too large."""
    attachment = wire.pack(code)
    digest = wire.attachment_digest(attachment) if code and len(attachment) <= wire.MAX_ATTACHMENT_BYTES else None
    return Tuned(replace(tuned.record, attachment=digest), {digest: attachment} if digest else {})


def code_of(tuned: Tuned) -> dict[str, bytes]:
    with suppress(DamagedData):
        attachment = tuned.attachments.get(tuned.record.attachment or "", b"")
        return wire.unpack(attachment, dict[str, bytes], "attachment", wire.MAX_ATTACHMENT_BYTES)
    return {}


def _is_outdone(held: Range, other: FamilyRanges) -> bool:
    return any(not other.gaps(held.box, effort) for effort in EFFORTS[EFFORTS.index(held.effort) + 1 :])


def _weaker(first: Ranked, second: Ranked) -> Ranked:
    """A plan's entry speaks for all its ranges."""
    return replace(
        first,
        deterministic=first.deterministic and second.deterministic,
        capturable=first.capturable and second.capturable,
        contained=second.contained if second.is_unchecked or second.contained is False else first.contained,
    )
