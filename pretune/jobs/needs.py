"""Whether a problem needs a job, given what is stored for it. Producers and workers both ask here.

`pytorch` is the version of PyTorch that would do the work, or "" for none.
"""

from functools import partial

from pretune.cache.reading import Miss
from pretune.cache.stored import LaterRecord
from pretune.schema.box import Box
from pretune.schema.family import Span
from pretune.schema.problem import Problem
from pretune.schema.ranges import FamilyRanges
from pretune.schema.record import EFFORTS, Effort, Range, Record, release_of
from pretune.schema.serving import baseline_of

ANY_PYTORCH = "0"  # assumed for a target until one of its workers has said what it has


def needs_completing(record: Record, pytorch: str) -> bool:
    """Whether the record's plans must be verified and timed again, whatever effort is asked for.

    `record` is one problem's, or a range's at one of its sizes. This must be false of the record that a worker with
    this PyTorch then stores, or the job would come back for ever.
    """
    outdated = record.baseline is None or record.baseline.pytorch_release < release_of(pytorch)
    return outdated or is_unchecked(record)


def serves_pytorch(record: Record) -> bool:
    """Whether PyTorch programs take the record as final: its plans are checked, and PyTorch's call was their rival."""
    baselines = [sample.baseline for held in record.ranges for sample in held.samples] or [baseline_of(record)]
    return all(each.source == "pytorch" for each in baselines) and not is_unchecked(record)


def is_unchecked(record: Record) -> bool:
    return any(ranked.is_unchecked for ranked in record.plans)


def needs_tuning(problem: Problem | None, stored: Record | Miss, effort: Effort) -> bool:
    """Whether it has no record, one made with less effort, or one that leaves out sizes of its range."""
    if isinstance(stored, Miss):
        return stored.reason != "newer"
    if isinstance(stored, LaterRecord):
        return False
    if isinstance(problem, Span):
        return bool(FamilyRanges(stored).gaps(problem.box, effort))
    return EFFORTS.index(stored.evidence.effort) < EFFORTS.index(effort)


def is_incomplete(problem: Problem, stored: Record | Miss, pytorch: str) -> bool:
    """Whether its record needs completing or, for a span, any of the ranges that hold its sizes."""
    if isinstance(stored, Miss | LaterRecord):
        return False
    if isinstance(problem, Span):
        return bool(_incomplete_efforts(problem, stored, pytorch))
    return needs_completing(stored, pytorch)


def needs_job(problem: Problem, stored: Record | Miss, effort: Effort, pytorch: str, force: bool = False) -> bool:
    if force and isinstance(stored, Record) and not isinstance(stored, LaterRecord):
        return True
    return needs_tuning(problem, stored, effort) or is_incomplete(problem, stored, pytorch)


def search_effort(problem: Problem, stored: Record | Miss, effort: Effort, pytorch: str, force: bool = False) -> Effort:
    """A quick search completes one problem's record. A range is completed by tuning it again at its own effort."""
    efforts = [effort if needs_tuning(problem, stored, effort) else EFFORTS[0]]
    if force and isinstance(stored, Record):
        efforts += effort, stored.evidence.effort
    if isinstance(problem, Span) and isinstance(stored, Record):
        efforts += _incomplete_efforts(problem, stored, pytorch)
        efforts += (held.effort for held in _unchecked_ranges(FamilyRanges(stored)))
    return max(efforts, key=EFFORTS.index)


def sizes_to_tune(span: Span, stored: Record | Miss, effort: Effort, pytorch: str) -> list[Box]:
    if isinstance(stored, Miss):
        return [span.box]
    ranges = FamilyRanges(stored)
    boxes = ranges.gaps(span.box, effort, partial(_range_needs_completing, ranges, pytorch))
    for held in _unchecked_ranges(ranges) if boxes else ():
        boxes += held.box.without(boxes)
    return boxes


def _unchecked_ranges(ranges: FamilyRanges) -> list[Range]:
    """Any job of the family redoes all of these: ranges share plans, and a plan stays unchecked while one is left."""
    return [held for held in ranges.record.ranges if any(each.is_unchecked for each in ranges.plans(held).values())]


def _incomplete_efforts(span: Span, record: Record, pytorch: str) -> list[Effort]:
    ranges = FamilyRanges(record)
    serving = (held for held, _ in ranges.holders(span.box) if held)
    return [held.effort for held in serving if _range_needs_completing(ranges, pytorch, held)]


def _range_needs_completing(ranges: FamilyRanges, pytorch: str, held: Range) -> bool:
    oldest = min(held.samples, key=lambda sample: sample.baseline.pytorch_release, default=None)
    return bool(oldest and needs_completing(ranges.record_at(held, oldest.sizes, ranges.record.problem), pytorch))
