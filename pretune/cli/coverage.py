"""--min-coverage: the share of a workload's calls that have a record, as a gate for pipelines."""

import math
import re
import reprlib
from collections.abc import Sequence
from fractions import Fraction

from pretune.cache.library import Miss
from pretune.jobs.needs import is_unchecked, serves_pytorch
from pretune.schema.errors import BadInput, PretuneError
from pretune.schema.record import Record
from pretune.workloads import Workload


def parse_coverage(text: str | None) -> Fraction | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(\d{1,3}(?:\.\d{0,20})?|\.\d{1,20}) ?(%?)", text.strip(), re.ASCII):
        share = Fraction(match[1]) / (100 if match[2] else 1)
        if share <= 1:
            return share
    raise BadInput(f"--min-coverage: expected a fraction from 0 to 1, such as 0.95 or 95%; got {reprlib.repr(text)}")


def coverage(workload: Workload, results: Sequence[Record | Miss]) -> Fraction:
    """A record counts if programs are served from it. Those that a recording shows are PyTorch's."""
    covered = sum(
        item.count
        for item, found in zip(workload.items, results, strict=True)
        if isinstance(found, Record)
        and (serves_pytorch(found) if item.problem in workload.recorded else not is_unchecked(found))
    )
    return Fraction(covered, sum(item.count for item in workload.items) or 1)


def percent(share: Fraction) -> str:
    """Rounded down, so that 100% is all."""
    return f"{math.floor(share * 10_000) / 100:g}%"


def require_coverage(share: Fraction, least: Fraction | None, target_id: str | None) -> None:
    if least is not None and share < least:
        raise PretuneError(
            f"{percent(share)} of the workload's calls have a usable record for {target_id or 'any target'}, and"
            f" --min-coverage asks for {float(least * 100):g}%"
        )
