"""Spend a range's time: on parting it where the winner changes, then on the samples that its plans still need."""

import time
from collections.abc import Callable, Iterable, Sequence

from pretune.schema.record import Sample
from pretune.schema.tensor import Shape
from pretune.search.contract import Untunable
from pretune.search.ranges.regions import LEAST_SAMPLES, Plans, Region

Timer = Callable[[Shape, Iterable[str]], Sample]

MOST_REGIONS = 48
_PARTING_SHARE = 0.5


def part(regions: Sequence[Region], plans: Plans, timer: Timer, seconds: float) -> list[Region]:
    """Each region gets its ends and two sizes between, whatever the time."""
    regions = list(regions)
    for region in regions:
        _open(region, plans, timer)
    began = time.monotonic()
    while (spent := time.monotonic() - began) < seconds:
        urges = [region.urge_to_part(plans) for region in regions]
        needs = [(need, region) for region in regions if (need := _need(region, plans)) > 0]
        may_part = any(urges) and len(regions) < MOST_REGIONS
        if may_part and (spent < _PARTING_SHARE * seconds or not needs):
            parted = regions.pop(urges.index(max(urges)))
            parts = parted.parts(plans)
            for region in parts:
                _open(region, plans, timer)
            # Near the end, its parts might never get the samples that it has.
            if spent >= _PARTING_SHARE * seconds and parted.proven(plans):
                while time.monotonic() - began < seconds and (
                    needy := [each for each in parts if _need(each, plans) > 0]
                ):
                    _sample_between(needy[0], plans, timer)
                if any(_need(each, plans) > 0 for each in parts):
                    return [*regions, parted]
            regions += parts
        elif needs:
            _sample_between(min(needs, key=lambda pair: pair[0])[1], plans, timer)
        else:
            break
    return regions


def _need(region: Region, plans: Plans) -> int:
    return min((need for name in region.chosen(plans) if (need := region.lacking(name)) > 0), default=0)


def _open(region: Region, plans: Plans, timer: Timer) -> None:
    for sizes in region.cell.ends():
        if all(sample.sizes != sizes for sample in region.samples):
            _sample(region, sizes, timer)
    while len(region.samples) < LEAST_SAMPLES and not (region.exhausted or region.too_large):
        _sample_between(region, None, timer)
    region.prune(plans)


def _sample_between(region: Region, plans: Plans | None, timer: Timer) -> None:
    known = {sample.sizes for sample in region.samples}
    sizes = next((sizes for sizes in region.cell.between() if sizes not in known), None)
    region.exhausted = sizes is None
    if sizes:
        _sample(region, sizes, timer)
    if plans:
        region.prune(plans)


def _sample(region: Region, sizes: Shape, timer: Timer) -> None:
    try:
        region.samples.append(timer(sizes, region.contenders))
    except Untunable:
        region.too_large = True
