"""Families' records: made up, or really tuned with made-up times."""

import pytest
from msgspec.structs import replace

from pretune.schema.box import Box
from pretune.schema.family import families
from pretune.schema.plan import Composite, KernelPlan, NumpyPlan, plan_id
from pretune.schema.record import Range, Sample, Timing
from pretune.search.contract import SearchOptions
from pretune.search.ranges import sampling
from pretune.search.ranges.tuning import tune_span
from tests.support import records
from tests.support.tuning import profiler_on


def span(problem, low, high):
    """Over a GEMM's tokens, given as numbers, or over all the family's sizes."""
    family = next(families(problem))
    corners = ((1, end, 1)[: len(family.places)] if isinstance(end, int) else end for end in (low, high))
    return family.over(Box(*corners))


def made_up(*parts, problem=None, target="cpu", effort="standard", workspace=0):
    """Each part is a least size, a greatest, and NumPy's algorithms, which take half the baseline's time."""
    problem = problem or records.gemm()
    names = list(dict.fromkeys(name for part in parts for name in part[2:]))
    base = records.tuned(problem, target, names or ["matmul"], effort=effort)
    ranges = []
    for low, high, *held in parts:
        box, ids = span(problem, low, high).box, [plan_id(NumpyPlan(name)) for name in held]
        timings = {name: Timing(10.0 + place, 11.0, workspace) for place, name in enumerate(ids)}
        samples = tuple(Sample(sizes, records.BASELINE, timings) for sizes in box)
        ranges.append(Range(*box, (1,) * len(box.low), effort, tuple(ids), samples))
    whole = next(families(problem)).over(Box.around(corner for held in ranges for corner in held.box))
    plans = base.record.plans if names else ()
    return replace(base, record=replace(base.record, problem=whole, plans=plans, ranges=tuple(ranges)))


def resampled(family, change):
    """A made-up family of one range, with the samples that `change` makes of that range's."""
    (held,) = family.record.ranges
    held = replace(held, samples=tuple(change(held.samples)))
    return replace(family, record=replace(family.record, ranges=(held,)))


def tune_favouring(device, wanted, is_favoured=None, **options):
    """Really searched, built and verified. But whatever the clock says, the favoured plans beat the baseline: by
    default ours, where there are some."""
    timed = sampling.Sampler.time

    def time(sampler, sizes, names):
        sample = timed(sampler, sizes, names)
        baseline = replace(sample.baseline, source="pytorch", time_us=100.0, flushed_us=100.0, noise_us=0.0)
        timings = {}
        for name, timing in sample.timings.items():
            plan = sampler.plans[name].plan
            favoured = is_favoured(plan, sizes) if is_favoured else isinstance(plan, Composite | KernelPlan)
            timings[name] = Timing(*[40.0 if favoured else 70.0] * 2, timing.workspace_bytes)
        return replace(sample, baseline=baseline, timings=timings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling.Sampler, "time", time)
        for name, value in {"_HOPELESS": 1e9, "_NEAR_THE_BEST": 1e9, "_ENGINES": 6}.items():
            patch.setattr(sampling, name, value)
        return tune_span(wanted, profiler_on(device), SearchOptions(**options), lambda step: None)
